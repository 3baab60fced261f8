"""A MkDocs hook that replaces each line `::: module` with the reference of that module.

It imports the module and does not read its source, since a rule gets its signature from librift.
"""

import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

WIDTH = 80  # of a signature's lines
ENTRY = re.compile(r"^(\w+(?:, \w+)*(?:=\S+)?): ", re.MULTILINE)  # as in "maximize=False: ascend"
DEFAULTS = re.compile(r"Options and their defaults\. |(\n    \w+=\S+)+\Z")  # the signature has them


def on_page_markdown(markdown: str, **_: Any) -> str:
    def reference(line: re.Match[str]) -> str:
        return "\n\n".join(describe_module(importlib.import_module(line[1]))) + "\n"

    return re.sub(r"^::: (\S+)$", reference, markdown, flags=re.MULTILINE)


def describe_module(module: ModuleType) -> Iterator[str]:
    yield heading(2, module.__name__)
    yield from paragraphs(module.__doc__)
    public = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    for name, item in public.items():
        if inspect.ismodule(item):
            continue
        yield heading(3, f"{module.__name__}.{name}")
        if not (inspect.isclass(item) and issubclass(item, Exception)):
            yield signature(name, item)
        if inspect.isclass(item):
            yield from describe_class(f"{module.__name__}.{name}", item, list(public.values()))
        else:
            yield from paragraphs(item.__doc__)


def describe_class(path: str, cls: type, public: list[Any]) -> Iterator[str]:
    """A member that it inherits is shown under the most general public class that has it."""
    if not (cls.__doc__ or "").startswith(f"{cls.__name__}("):  # which is a NamedTuple's own
        yield from paragraphs(cls.__doc__)
    parent = next((base for base in cls.__mro__[1:] if base in public), None)
    if parent:
        yield f"Derives from [`{parent.__name__}`](#{path.rpartition('.')[0]}.{parent.__name__})."
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("pyrift")]
    members = {
        name: member
        for base in ours
        for name, member in vars(base).items()
        if inspect.isfunction(member) or isinstance(member, property)
        if not name.startswith("_") and not (parent and hasattr(parent, name))
    }
    if plain := [f"`{name}`" for name in sorted(members) if not members[name].__doc__]:
        yield f"Also has {', '.join(plain)}."
    for name, member in sorted(members.items()):
        if member.__doc__:
            yield heading(4, f"{path}.{name}")
            if inspect.isfunction(member):
                yield signature(name, functools.partial(member, None))
            yield from paragraphs(member.__doc__)


def heading(level: int, path: str) -> str:
    title = path if level == 2 else path.rpartition(".")[2]
    return f"{'#' * level} `{title}` {{ #{path} }}"


def signature(name: str, item: Any) -> str:
    full = inspect.signature(item)
    parameters = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    text = re.sub(r"<.*?>", "...", f"{name}{inspect.Signature(parameters)}")  # a sentinel default
    return fenced("python", textwrap.fill(text, WIDTH, subsequent_indent="    "))


def paragraphs(docstring: str | None) -> Iterator[str]:
    """Markdown for a docstring, which is written as plain text for `help`."""
    text = DEFAULTS.sub("", inspect.cleandoc(docstring or ""))
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(">>>"):
            yield fenced("pycon", paragraph)
        elif paragraph.startswith(" "):
            yield fenced("text", textwrap.dedent(paragraph))
        else:
            prose = re.sub(r"https?://\S+", r"<\g<0>>", paragraph)
            yield ENTRY.sub(r"- `\1`: ", prose) if ENTRY.match(prose) else prose


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"
