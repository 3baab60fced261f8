"""A fingerprint of the sources of the compiled libraries. The build runs this file as a script."""

import hashlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATTERNS = "meson.build", "capi/**/[!.]*", "kernels/**/[!.]*", "bindings/python/reader/[!.]*"
_SUFFIXES = {".build", ".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".metal"}


def fingerprint() -> str:
    paths = [path for pattern in _PATTERNS for path in ROOT.glob(pattern)]
    digest = hashlib.sha256()
    for path in sorted(paths):
        if path.suffix in _SUFFIXES:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(fingerprint())
