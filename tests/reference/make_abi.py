"""Records what compiled callers rely on in abi.txt: python -m tests.reference.make_abi"""

import re
from pathlib import Path

import cffi
from pycparser import CParser, c_ast
from pycparser.c_generator import CGenerator

PATH = Path(__file__).with_name("abi.txt")
HEADER = Path(__file__).parents[2] / "capi" / "rift.h"

PREAMBLE = """\
# rift.h as compiled callers see it on 64-bit targets. Made by `python -m tests.reference.make_abi`.
# Lines may be added, and a struct with a struct_size may grow at its end. Any other change breaks
# old programs: raise RT_ABI_VERSION and the soversion.
"""


def describe(header):
    """A line for each function, constant, type and field."""
    passed_over = r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|^#[^\n]*"
    code = re.sub(passed_over, "", header, flags=re.DOTALL | re.MULTILINE)
    ffi, spell = cffi.FFI(), CGenerator().visit
    ffi.cdef(code)
    constants = ffi.dlopen(None)
    integers = sorted(set(re.findall(r"\bu?int\d+_t\b", code)))
    unit = CParser().parse("".join(f"typedef int {name};" for name in integers) + code)

    for node in unit.ext[len(integers) :]:
        inner = getattr(node.type, "type", None)
        if isinstance(node.type, c_ast.Enum):
            for constant in node.type.values:
                yield f"constant {constant.name} = {getattr(constants, constant.name)}"
        elif isinstance(node.type, c_ast.FuncDecl):
            yield f"function {spell(node)}"
        elif isinstance(inner, c_ast.Struct) and inner.decls:
            yield f"struct {node.name}: {ffi.sizeof(node.name)} bytes"
            for field in inner.decls:
                yield f"field {node.name} at {ffi.offsetof(node.name, field.name)}: {spell(field)}"
        else:
            yield spell(node)


def text():
    return PREAMBLE + "".join(line + "\n" for line in describe(HEADER.read_text()))


if __name__ == "__main__":
    PATH.write_text(text())
