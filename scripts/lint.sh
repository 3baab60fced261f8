#!/usr/bin/env bash
# Formatters, linters and the type checker. Needs `pip install ".[test-all,lint]"`, cargo and Go.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff check
ruff format --check
mypy
git ls-files -z '*.[ch]' '*.[ch]pp' '*.cu' '*.cuh' '*.metal' |
    xargs -0 clang-format --dry-run --Werror

# Neither language needs librift installed for this.
(
    cd bindings/rust
    export RIFT_NO_LINK=1 RUSTDOCFLAGS=-Dwarnings
    cargo fmt --check
    cargo clippy --quiet --all-targets -- -D warnings
    cargo doc --quiet
)
gofmt -l bindings/go | (! grep .)
CGO_ENABLED=1 CC=cc PKG_CONFIG=true CGO_CFLAGS="-I$PWD/capi" go -C bindings/go vet ./...

tidy() { # compiler flags; the files come on standard input
    xargs -P "$(getconf _NPROCESSORS_ONLN)" -I{} clang-tidy --quiet {} -- -I. -Wall -Wextra "$@"
}
git ls-files 'capi/*.c' 'kernels/*.c' 'bindings/python/*.c' examples/c/train.c |
    tidy -std=gnu11 -Icapi -DRT_VERSION='""'
git ls-files 'kernels/*.cpp' | tidy -std=c++20 -fopenmp-simd \
    -DRT_RUN_REDUCTION_TILES=rt_run_reduction_tiles_baseline \
    -DRT_RUN_TILES=rt_run_tiles_baseline -DRT_RUN_LOSS_TILES=rt_run_loss_tiles_baseline
git ls-files 'kernels/*.cu' | tidy -std=c++20 -xc++ -Itests/backends/emulation/cuda -Wno-unknown-pragmas
