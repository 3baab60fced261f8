#!/usr/bin/env bash
# The stress tests at full size: about 40 minutes, and 17 GB of memory. Arguments go to pytest.
# Needs `pip install ".[test-all,benchmarks]"`, and the system packages that .ci/run lists.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest tests/stress --full -m "not huge" -rsP "$@"
pytest tests -m huge "$@"
python benchmarks/scaling.py
