"""python -m pyrift info"""

import argparse

import pyrift
from pyrift._native import BACKENDS, decode, lib, library_path, query


def _status(backend: str) -> str:
    if not query("int32_t", lib.rt_backend_is_built, BACKENDS[backend]):
        return "not built"
    if pyrift.backend_available(backend):
        return "built, usable"
    return f"built, but {decode(lib.rt_last_error())}"


def _print_info() -> None:
    print(f"pyrift {pyrift.__version__} (ABI {lib.rt_abi_version()})")
    print(f"library: {library_path}")
    for backend in BACKENDS:
        print(f"{backend}: {_status(backend)}")
    if pyrift.backend_available("cpu"):
        print(f"instruction set: {pyrift.instruction_set()}")
    print(f"threads: {pyrift.thread_count()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m pyrift")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("info", help="say what runs here").set_defaults(run=_print_info)
    parser.parse_args().run()
