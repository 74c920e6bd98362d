#!/usr/bin/env bash
# Checks style in all code, types in the source, and the direction of imports.
source "$(dirname "$0")/common.sh"

# mypy reads the annotations of the packages that the benchmark and the example use.
EP_CUDA_VENV=$VENV ci/install.sh lint,test
"$VENV/bin/ruff" check .
"$VENV/bin/ruff" format --check .
"$VENV/bin/mypy"
"$VENV/bin/lint-imports"
