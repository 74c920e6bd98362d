#!/usr/bin/env bash
# Installs ep-cuda and runs the tests: on the emulator, and on the GPU too if there is one.
# usage: ci/test.sh [PYTEST_ARGUMENT ...]
source "$(dirname "$0")/common.sh"

EP_CUDA_VENV=$VENV ci/install.sh test
pytest_on_all_cores "$VENV" "$@"
