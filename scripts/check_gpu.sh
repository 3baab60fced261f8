#!/usr/bin/env bash
# Builds pyrift for this machine's GPU, then tests, sanitizes and benchmarks it there.
#
#   scripts/check_gpu.sh [benchmarks] [tests] [sanitizer]      (default: all three)
#
# It uses no network, so these must be installed: nvcc and compute-sanitizer, torch for CUDA, CuPy,
# meson-python, ninja, pytest-xdist, and what pyproject.toml lists for the package and for the
# extras test-all and benchmarks. Logs go to build/gpu/. After the build, the time limits below
# hold it to eight minutes: a job that runs past its own fails.
set -euo pipefail
cd "$(dirname "$0")/.."
stages=" ${*:-tests sanitizer benchmarks} "
work=$PWD/build/gpu
rm -rf "$work" && mkdir -p "$work"

architecture=$(python3 -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())')
python3 -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$work/site" \
    -Csetup-args=-Dcuda=enabled -Csetup-args=-Dgpu_architectures="$architecture" .
# Python imports the clone's package from here, and that loads the first library on the path.
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
python3 -m pyrift info | tee "$work/info.log"
grep -q "^cuda: built, usable" "$work/info.log" # or the tests marked `gpu` would skip

jobs=()
start() { # a name, a limit in seconds, and a command that runs beside the others
    local name=$1 limit=$2
    shift 2
    (timeout -s INT -k 10 "$limit" "$@" >"$work/$name.log" 2>&1 && echo "$name: $(tail -n 1 "$work/$name.log")" ||
        { echo "$name FAILED:" && tail -n 40 "$work/$name.log" && false; }) &
    jobs+=($!)
}
failed=0
finish() {
    for job in "${jobs[@]}"; do wait "$job" || failed=1; done
    jobs=()
}

if [[ $stages == *" benchmarks "* ]]; then
    # The whole benchmark takes longer: run benchmarks/run.py --device cuda for that.
    start benchmarks 130 python3 benchmarks/run.py --device cuda --seconds 0.2 --suites adamw \
        dropin_{adamw,compact,bfloat16,unclipped} muon cross_entropy queued_steps captured_training \
        fused_head average schedule_free adafactor lion adagrad --workloads mlp lora gpt2 \
        perceptron convolutions transformer matrices-128 gpt2-matrices 2048x50257 256x1000 \
        gpt2-half-ignored gpt2-bfloat16 llama-bfloat16
    finish
    cat "$work/benchmarks.log"
fi

# Processes take turns on the card, so each wait is slow, and the contract's cases are sampled.
contract=(tests/contract tests/torch/test_rules.py)
pytest=(python3 -m pytest -q -p no:cacheprovider --tb=short)
# Host backtraces would keep Python frames alive, which the tests of collection notice.
sanitize=(compute-sanitizer --error-exitcode 1 --report-api-errors no --show-backtrace device --tool)
if [[ $stages == *" tests "* ]]; then
    # This fills the GPU's memory, so it runs alone.
    start full-card 45 "${pytest[@]}" tests/backends/test_cuda_streams.py -k does_not_fit
    finish
    start contract-torch 300 "${pytest[@]}" "${contract[@]}" --device torch --every 3 -n 3
    start contract-cupy 300 "${pytest[@]}" "${contract[@]}" --device cupy --every 7 -n 2
    start contract-queued 300 "${pytest[@]}" tests/contract --ignore-glob '*/test_loss*' \
        --device torch --device-decides --every 4 -n 4
    start hardware 300 "${pytest[@]}" tests/backends tests/torch -m gpu -k "not does_not_fit" -n 4
fi
if [[ $stages == *" sanitizer "* ]]; then
    # Without torch's cache each tensor is an allocation of its own, whose ends memcheck knows. But
    # torch then cannot capture a graph.
    for tool in memcheck racecheck; do
        start $tool 300 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitize[@]}" $tool \
            "${pytest[@]}" tests/contract --device torch --cases 40 --every 48 -m "not gpu" \
            -k "not test_rounding and not long_ordinary_runs" # which repeat one launch for long
    done
fi
finish
exit $failed
