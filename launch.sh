#!/bin/bash
# Set up the environment, then quantize under mpirun, verify, and print a sample.
# With no arguments this is a small demonstration. See: ./launch.sh --help
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
if ! "$here/scripts/setup.sh" --no-dev --extra vision; then
  echo "Note: carrying on without the extra for vision models, which needs macOS 15." >&2
  "$here/scripts/setup.sh" --no-dev
fi
# The odd expansion is for bash 3.2, where an empty "$@" counts as unset.
exec "$here/.venv/bin/distq" launch ${1+"$@"}
