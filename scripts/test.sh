#!/bin/bash
# Set up the environment and run the tests. Extra arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# The tests start hundreds of Pythons, and each would otherwise compile transformers anew.
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadgroup "$@"
