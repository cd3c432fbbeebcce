#!/bin/bash
# Set up the environment and run the tests. Extra arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadgroup "$@"
