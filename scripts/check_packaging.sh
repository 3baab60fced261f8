#!/usr/bin/env bash
# Installs the latest commit as an sdist, a wheel and a git URL under each Python given, outside the
# checkout, and trains on the digits: check_packaging.sh python3.11 python3.15
# The first Python builds the one wheel that all of them install. Needs a package index, and
# no uncommitted change to librift's sources.
set -euo pipefail
(($# > 0)) || { echo "usage: $0 PYTHON..." >&2; exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bin=$work/venv/bin
accurate='digits: (9[5-9]|100)\.'
cpu_only=-Csetup-args=-Dcuda=disabled

"$1" -m venv "$work/builder"
"$work/builder/bin/pip" install --quiet build
"$work/builder/bin/python" -m build --quiet "$cpu_only" --outdir "$work" "$root"
sdist=$(echo "$work"/*.tar.gz) wheel=$(echo "$work"/*.whl)

for python in "$@"; do
    "$python" -m venv --clear "$work/venv"
    for source in "file://$wheel" "file://$sdist" "git+file://localhost$root"; do
        echo "$("$python" --version), $source"
        tools=$PATH
        [[ $source != *.whl ]] || tools=$bin # no compiler
        (
            cd "$(mktemp -d "$work/run.XXXXXX")"
            PATH=$tools "$bin"/pip install --quiet "$cpu_only" "pyrift-optim[examples] @ $source"
            TQDM_DISABLE=1 "$bin"/python "$root/examples/digits.py" | grep -E "$accurate"
            (cd "$root" && "$bin"/python -m pyrift info >/dev/null) # the clone accepts this build
            "$bin"/pip uninstall --quiet --yes pyrift-optim
        )
    done
done
