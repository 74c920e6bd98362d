#!/usr/bin/env bash
# Installs ep-cuda and compares sentences with MiniLM, on the GPU if there is one.
# usage: ci/demo.sh [--provider NAME] [SENTENCE ...]
source "$(dirname "$0")/common.sh"

EP_CUDA_VENV=$VENV ci/install.sh examples
exec "$VENV/bin/python" -m ep_cuda.examples.embed "$@"
