#!/usr/bin/env bash
# Installs this machine's wheel and the sdist from dist/, and the latest commit as a git URL, under
# each Python given, and trains on the digits: check_packaging.sh python3.11 python3.15
# Run build_wheels.sh first, with no uncommitted change to librift's sources. Needs a package index.
set -euo pipefail
(($# > 0)) || { echo "usage: $0 PYTHON..." >&2; exit 2; }
unset PYTHONPATH RIFT_LIBRARY
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bin=$work/venv/bin
accurate='digits: (9[5-9]|100)\.'
cpu_only=-Csetup-args=-Dcuda=disabled

for python in "$@"; do
    "$python" -m venv --clear "$work/venv"
    # pip chooses the wheel by its tag, as it would from an index.
    "$bin"/pip download --quiet --no-deps --no-index --only-binary :all: \
        --find-links "$root/dist" --dest "$work" pyrift-optim
    wheel=$(echo "$work"/*.whl)
    sdist=$root/dist/$(basename "${wheel%-py3-*}").tar.gz
    for source in "file://$wheel" "file://$sdist" "git+file://localhost$root"; do
        echo "$("$python" --version), $source"
        tools=$PATH
        [[ $source != *.whl ]] || tools=$bin # no compiler
        (
            cd "$(mktemp -d "$work/run.XXXXXX")"
            PATH=$tools "$bin"/pip install --quiet "$cpu_only" "pyrift-optim[examples] @ $source"
            PATH=$bin TQDM_DISABLE=1 python "$root/examples/digits.py" | grep -E "$accurate"
            (cd "$root" && "$bin"/python -m pyrift info >/dev/null) # the clone accepts this build
            "$bin"/pip uninstall --quiet --yes pyrift-optim
        )
    done
done
