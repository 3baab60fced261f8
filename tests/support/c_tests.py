"""The names of the C tests, and the environment to run them in."""

import re

from tests.support.builds import ROOT

C_SOURCES = sorted((ROOT / "tests" / "native" / "c").glob("*.c"))
C_TESTS = [name for path in C_SOURCES for name in re.findall(r"\bTEST\((\w+)\)", path.read_text())]
SANITIZERS = {
    "ASAN_OPTIONS": "detect_leaks=1:detect_stack_use_after_return=1",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
}
