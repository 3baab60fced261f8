"""meson-python, but with a wheel for any Python 3: librift uses nothing of the interpreter's."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import mesonpy
from mesonpy import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def build_wheel(wheel_directory: str, *arguments: Any, **keywords: Any) -> str:
    wheel = Path(wheel_directory, mesonpy.build_wheel(wheel_directory, *arguments, **keywords))
    retag = [sys.executable, "-m", "wheel", "tags", "--python-tag=py3", "--abi-tag=none"]
    return subprocess.check_output([*retag, "--remove", str(wheel)], text=True).strip()
