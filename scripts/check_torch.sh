#!/usr/bin/env bash
# Runs the tests of pyrift.torch against one version of torch, in an environment of its own under
# build/. Needs a package index. Further arguments go to pytest.
#
#   scripts/check_torch.sh 2.11.0 [-x -k state]
set -euo pipefail
(($# > 0)) || { echo "usage: $0 TORCH_VERSION [PYTEST_ARGUMENT...]" >&2; exit 2; }
cd "$(dirname "$0")/.."
version=$1
shift

python3 -m venv "build/torch-$version"
source "build/torch-$version/bin/activate"
pip install --quiet -Csetup-args=-Dcuda=disabled ".[test-torch]" "torch==$version"
python -c 'import torch; print("torch", torch.__version__)'
pytest tests/torch "$@"
