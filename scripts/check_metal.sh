#!/usr/bin/env bash
# Builds pyrift on an Apple silicon Mac, and tests the Metal backend on its GPU.
# Needs macOS 14, Xcode's command line tools and Python 3.11 or later. It writes only under build/.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 -m venv build/metal
source build/metal/bin/activate
pip install --quiet --config-settings=setup-args=-Dmetal=enabled ".[test]" "mlx>=0.32" "torch>=2.13"

info=$(python -m pyrift info)
echo "$info"
grep -q "^metal: built, usable" <<<"$info"

# Metal's validation layer ends the process at any call that breaks its rules.
MTL_DEBUG_LAYER=1 pytest -q --device=metal tests/contract tests/torch/test_rules.py \
    tests/backends/metal/check_backend.py
pytest -q tests/backends/test_apple_libraries.py
