"""Turns rift.h into the cffi module that pyrift imports: make_declarations.py HEADER OUTPUT."""

import re
import sys
from pathlib import Path

import cffi

# The DLPack structs that pyrift reads, from https://dmlc.github.io/dlpack/latest/c_api.html
DLPACK = """
typedef struct {
    uintptr_t data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned_tensor;
"""


def declarations_in(header: str) -> str:
    """The header without its preprocessor lines, which cffi does not take."""
    without_cplusplus = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    # Tables of arrays are built many times faster from integers than from pointer objects.
    with_addresses = without_cplusplus.replace("void *data;", "uintptr_t data;")
    return re.sub(r"^#.*", "", with_addresses, flags=re.MULTILINE)


if __name__ == "__main__":
    builder = cffi.FFI()
    builder.cdef(declarations_in(Path(sys.argv[1]).read_text(encoding="utf-8")) + DLPACK)
    builder.set_source("pyrift._declarations", None)
    builder.emit_python_code(sys.argv[2])
