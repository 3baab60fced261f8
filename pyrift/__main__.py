"""python -m pyrift info | config"""

import argparse
import shlex

import pyrift
from pyrift._ffi.loading import BUILT
from pyrift._ffi.native import BACKENDS, decode, lib, library_path, query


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
    print(f"threads from: {decode(query('char*', lib.rt_thread_source))}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pyrift")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say what runs here")
    config = commands.add_parser("config", help="say how to build against this package's librift")
    for option, answer, meaning in (
        ("--cflags", shlex.quote(f"-I{BUILT}"), "the compiler's flags"),
        ("--libs", shlex.join([f"-L{BUILT}", f"-Wl,-rpath,{BUILT}", "-lrift"]), "the linker's"),
        ("--pkgconfigdir", BUILT, "the folder of rift.pc, for PKG_CONFIG_PATH"),
    ):
        config.add_argument(option, action="append_const", dest="asked", const=answer, help=meaning)

    arguments = parser.parse_args()
    if arguments.command == "info":
        _print_info()
    elif arguments.asked:
        print(*arguments.asked)
    else:
        config.error("give at least one option")


if __name__ == "__main__":
    _main()
