#!/usr/bin/env bash
# Formatters, linters and the type checker. Needs `pip install ".[test,lint]"`.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff check
ruff format --check
mypy
git ls-files -z '*.[ch]' '*.[ch]pp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror

tidy() { # compiler flags; the files come on standard input
    xargs -P "$(getconf _NPROCESSORS_ONLN)" -I{} clang-tidy --quiet {} -- -I. -Wall -Wextra "$@"
}
git ls-files 'capi/*.c' 'kernels/*.c' | tidy -std=gnu11 -DRT_VERSION='""'
git ls-files 'kernels/*.cpp' | tidy -std=c++20 -fopenmp-simd \
    -DRT_RUN_TILES=rt_run_tiles_baseline -DRT_RUN_LOSS_TILES=rt_run_loss_tiles_baseline
git ls-files 'kernels/*.cu' | tidy -std=c++20 -xc++ -Itests/emulation/cuda -Wno-unknown-pragmas
