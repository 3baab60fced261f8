"""Finds what Metal's compiler would refuse, without that compiler.

Clang's C++ for OpenCL has the same address spaces and no double. The rest of section 1.5.4 of the
Metal Shading Language Specification is looked for in the syntax tree.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

CLANG = sys.executable, "-m", "ziglang", "clang", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"
HEADERS = Path(__file__).with_name("opencl")
OPENCL = (
    *("-x", "clcpp", "-cl-std=clc++2021", "--target=spir64", "-cl-no-stdinc", f"-I{HEADERS}"),
    *("-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64"),
    "-D__METAL_VERSION__=300",
    "-Wno-unknown-attributes",  # Metal's own
    "-Wno-unused-const-variable",
    "-Wpre-c++17-compat",  # Metal 3 is C++14
)
FORBIDDEN = {"LambdaExpr", "CXXNewExpr", "CXXDeleteExpr", "CXXNoexceptExpr", "GotoStmt"}
# Clang takes these in C++14 too.
HEXADECIMAL_FLOAT = r"\b0x[\da-f.]+p-?\d+f\b"


def problems(text):
    plain = re.sub(HEXADECIMAL_FLOAT, "1.0f", text)
    command = *CLANG, *OPENCL, "-Xclang", "-ast-dump=json", "-"
    result = subprocess.run(command, input=plain, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        return [result.stderr]
    return list(_problems_in(json.loads(result.stdout), in_function=False))


def _problems_in(node, in_function):
    kind, name = node.get("kind", ""), node.get("name", "")
    written = node.get("type", {}).get("qualType", "")
    if node.get("isImplicit") or name == "as_type":
        return
    if kind in FORBIDDEN:
        yield f"{kind} is not allowed"
    if node.get("bases"):
        yield f"{name} has a base class"
    if kind in ("VarDecl", "ParmVarDecl", "FieldDecl") or kind.endswith("CastExpr"):
        declared = kind != "ImplicitCastExpr"
        if declared and re.search("[*&]", written) and not _has_address_space(written):
            yield f"{name} ({written}) points into no address space"
    if kind == "VarDecl" and not in_function and "__constant" not in written:
        yield f"{name} is outside a function, but not constant"
    if kind == "VarDecl" and in_function and node.get("storageClass") == "static":
        yield f"{name} is a static variable in a function"
    is_function = kind in ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl")
    for child in node.get("inner", ()):
        yield from _problems_in(child, in_function or is_function)


def _has_address_space(written):
    pointee = re.split("[*&]", written)[0]
    return "__generic" not in pointee and re.search("__(private|global|constant|local)", pointee)
