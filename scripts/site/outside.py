"""A MkDocs hook that brings in what lies outside docs/, so that links hold in a clone and the site.

The README becomes the first page. Any other file that a page links to becomes a page under source/.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def place_of(path: Path) -> str:
    """Where a file of the repository is in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    named = (place for place, page in PAGES.items() if page == path)
    return next(named, f"source/{path.relative_to(ROOT).as_posix()}.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for place, page in PAGES.items():
        files.append(File.generated(config, place, abs_src_path=str(page)))
    pages = [*PAGES.values(), *DOCS.glob("*.md")]
    linked = {(p.parent / link).resolve() for p in pages for link in LINK.findall(p.read_text())}
    for path in sorted(linked):
        if place_of(path).startswith("source/"):
            listing = f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text()}````"
            files.append(File.generated(config, place_of(path), content=listing))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if not page.file.abs_src_path:  # a listing
        return markdown
    folder = Path(page.file.abs_src_path).parent
    return LINK.sub(lambda link: place_of((folder / link[0]).resolve()), markdown)
