"""What runs: backends, instruction set and threads."""

from pyrift._ffi.native import BACKENDS, check, choose, decode, integer, lib, query


def backend_available(name: str) -> bool:
    """Whether "cpu", "cuda" or "metal" was built and can run here."""
    return bool(query("int32_t", lib.rt_backend_is_available, choose("backend", name, BACKENDS)))


def instruction_set() -> str:
    """The CPU kernels in use: "baseline", "avx2" or "avx512"."""
    return decode(query("char*", lib.rt_instruction_set))


def set_thread_count(count: int) -> None:
    """Limits the threads of CPU calls; 0 follows OpenMP again. Results never depend on it."""
    check(lib.rt_set_thread_count(integer("the thread count", count, "int32_t")))


def thread_count() -> int:
    """The most threads that a CPU call uses."""
    return int(query("int32_t", lib.rt_thread_count))
