"""A fingerprint of the sources that librift is built from. The build runs this file as a script."""

import hashlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".metal"}


def fingerprint() -> str:
    paths = (path for folder in ("capi", "kernels") for path in (ROOT / folder).rglob("[!.]*"))
    sources = sorted(path for path in paths if path.suffix in _SUFFIXES)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(fingerprint())
