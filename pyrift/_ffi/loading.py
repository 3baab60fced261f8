"""Finds and loads librift, its declarations and the reader, which the build adds to the package."""

import ctypes
import os
import sys
from importlib import machinery, util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_FILE_NAME = "librift.dylib" if sys.platform == "darwin" else "librift.so"
_DECLARATIONS = "pyrift._declarations"
_ADVICE = "Build and install it with `pip install .` in the repository"


def _find_installed_beside_clone() -> machinery.ModuleSpec:
    """In the root of a clone, Python imports the clone's package, in which nothing is built.

    It then uses the installed package's library, if that was built from the clone's sources.
    """
    from pyrift._ffi import sources  # hashing is not needed anywhere else

    folders = [str(Path(entry, "pyrift")) for entry in sys.path]
    found = machinery.PathFinder.find_spec(_DECLARATIONS, folders)
    if not (found and found.origin):
        raise ImportError(f"pyrift has no compiled library. {_ADVICE}.")
    record = Path(found.origin).with_name("sources.sha256")
    if not record.exists() or record.read_text() != sources.fingerprint():
        raise ImportError(
            f"the compiled library in {record.parent} was built from other sources than those in "
            f"{sources.ROOT}. {_ADVICE}, or run Python from another directory."
        )
    return found


_declarations: Any = util.find_spec(_DECLARATIONS) or _find_installed_beside_clone()
BUILT = Path(_declarations.origin).parent  # holds librift, rift.h, rift.pc and the reader


def load() -> tuple[Any, Any, str]:
    """cffi's `ffi`, the library, and its path."""
    module = util.module_from_spec(_declarations)
    _declarations.loader.exec_module(module)
    path = os.environ.get("RIFT_LIBRARY") or str(BUILT / _FILE_NAME)
    try:
        return module.ffi, module.ffi.dlopen(path), path
    except OSError as error:
        problem = f"pyrift cannot load its compiled library ({error})"
        raise ImportError(f"{problem}. {_ADVICE}.") from error


def load_reader(ways: object) -> Any:
    """The functions of bindings/python/reader, as attributes."""
    functions = SimpleNamespace()
    add_to = ctypes.PyDLL(str(BUILT / "libreader.so")).pyrift_add_reader
    add_to(ctypes.py_object(functions), ctypes.py_object(ways))
    return functions
