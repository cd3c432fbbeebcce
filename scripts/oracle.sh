#!/bin/bash
# Compare distq's output with transformers' own logits. PyTorch gets an environment of its own,
# in .oracle. Extra arguments go to benchmarks.oracle.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
version=$(.venv/bin/python -c 'from importlib.metadata import version; print(version("transformers"))')
[ -x .oracle/bin/pip ] || python3 -m venv .oracle
.oracle/bin/pip install --quiet torch==2.13.0 "transformers==$version"
exec .venv/bin/python -m benchmarks.oracle --python .oracle/bin/python "$@"
