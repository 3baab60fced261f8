#!/usr/bin/env python3
"""Makes the one text that Metal compiles at run time, and a C file that holds it."""

import argparse
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# These declare structs of doubles and host pointers, which Metal refuses. It needs their enums.
HOST_HEADERS = {ROOT / "capi/rift.h", ROOT / "kernels/batch.h"}

INCLUDE = r'^#include "(.+)"'
ENUM = r"^(?:typedef )?enum\b[^;]*;"
NEEDLESS = r"/\*(?s:.*?)\*/|//.*|^#pragma once"


def flatten(path: Path, seen: list[Path]) -> str:
    """The file with those that it includes in place, each once. `seen` receives their paths."""
    if path in seen:
        return ""
    seen.append(path)
    text = re.sub(NEEDLESS, "", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    if path in HOST_HEADERS:
        text = "\n".join(m[0] for m in re.finditer(f"{INCLUDE}|{ENUM}", text, re.MULTILINE))
    return re.sub(INCLUDE, lambda match: flatten(ROOT / match[1], seen), text, flags=re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "text", "c_file", "depfile"):
        parser.add_argument(name, type=Path)
    paths = parser.parse_args()
    seen: list[Path] = []
    text = flatten(paths.source.resolve(), seen)
    paths.text.write_text(text, encoding="ascii")
    codes = ",".join(map(str, text.encode("ascii") + b"\0"))
    paths.c_file.write_text(f"const char rt_metal_shaders[] = {{{codes}}};\n", encoding="ascii")
    inputs = " ".join(str(path).replace(" ", "\\ ") for path in seen)
    paths.depfile.write_text(f"{paths.text}: {inputs}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
