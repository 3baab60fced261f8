"""The Python snippets of the README and the docs run, a page at a time, and their links hold.

The tests of each other language run its snippets and commands.
"""

import re
import subprocess
import sys

import pytest

from tests.support.builds import ROOT
from tests.support.programs import snippets

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p, "python")], ids=lambda p: p.name)
def test_python_snippets_run(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page, "python")))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_worked_example_is_the_rule_as_it_is():
    page = (ROOT / "docs" / "architecture.md").read_text()
    [example] = re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)
    assert example in (ROOT / "kernels" / "rules" / "lion.hpp").read_text()
