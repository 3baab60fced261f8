"""Turns rift.h into the crate's raw declarations: make_sys.py HEADER OUTPUT."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

PREAMBLE = """\
//! The C API, for what the safe one leaves out. `rift.h` is its manual.

// Generated from rift.h by make_sys.py. Do not edit.
#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{c_char, c_void};
"""

INTEGERS = {
    f"{sign}int{bits}_t": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
SCALARS = {**INTEGERS, "float": "f32", "double": "f64", "char": "c_char", "void": "c_void"}


def parse(header: str) -> list[Any]:
    code = re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    code = re.sub(r"^#.*", "", code, flags=re.MULTILINE)
    stdint = "".join(f"typedef int {name};" for name in INTEGERS)
    return list(CParser().parse(stdint + code).ext[len(INTEGERS) :])


def expression(node: Any) -> str:
    return str(c_generator.CGenerator().visit(node))


def identifier(name: str) -> str:
    return f"r#{name}" if name in {"final", "type", "in", "match", "move", "ref", "use"} else name


def rust_type(node: Any) -> str:
    match node:
        case c_ast.TypeDecl(type=c_ast.IdentifierType(names=[name])):
            return SCALARS.get(name, name)
        case c_ast.PtrDecl(type=c_ast.FuncDecl() as function):
            return f'Option<unsafe extern "C" fn{signature(function)}>'
        case c_ast.PtrDecl(type=target):
            return f"*{'const' if 'const' in target.quals else 'mut'} {rust_type(target)}"
        case c_ast.ArrayDecl(type=element, dim=length):
            cast = "" if isinstance(length, c_ast.Constant) else " as usize"
            return f"[{rust_type(element)}; {expression(length)}{cast}]"
    raise ValueError(f"no Rust type for {node}")


def signature(function: Any) -> str:
    named = [parameter for parameter in function.args.params if parameter.name]
    if not named and expression(function.args) != "void":
        raise ValueError(f"parameters without names in {expression(function)}")
    parameters = ", ".join(f"{identifier(p.name)}: {rust_type(p.type)}" for p in named)
    result = rust_type(function.type)
    return f"({parameters})" + ("" if result == "c_void" else f" -> {result}")


def definition(node: Any) -> str:
    match node:
        case c_ast.Decl(type=c_ast.Enum(values=values)):
            return "\n".join(f"pub const {c.name}: i32 = {expression(c.value)};" for c in values)
        case c_ast.Typedef(name=name, type=c_ast.TypeDecl(type=c_ast.Struct(decls=None))):
            return f"#[repr(C)] #[derive(Debug)] pub struct {name} {{ _opaque: [u8; 0] }}"
        case c_ast.Typedef(name=name, type=c_ast.TypeDecl(type=c_ast.Struct(decls=members))):
            fields = "".join(f"pub {identifier(m.name)}: {rust_type(m.type)}," for m in members)
            derived = "#[derive(Clone, Copy, Debug, Default)]"
            return f"#[repr(C)] {derived} pub struct {name} {{ {fields} }}"
        case c_ast.Typedef(name=name, type=aliased):
            return f"pub type {name} = {rust_type(aliased)};"
    raise ValueError(f"no Rust definition for {node}")


def items(nodes: list[Any]) -> Iterator[str]:
    functions = [node for node in nodes if isinstance(node.type, c_ast.FuncDecl)]
    yield PREAMBLE
    yield from (definition(node) for node in nodes if node not in functions)
    declared = "".join(f"pub fn {node.name}{signature(node.type)};" for node in functions)
    yield f'unsafe extern "C" {{ {declared} }}'


if __name__ == "__main__":
    source = "\n\n".join(items(parse(Path(sys.argv[1]).read_text(encoding="utf-8"))))
    formatted = subprocess.check_output(["rustfmt", "--edition=2024"], input=source.encode())
    Path(sys.argv[2]).write_bytes(formatted)
