#!/usr/bin/env bash
# Runs a sample of the GPU tests under each tool of compute-sanitizer. ci/gpu.sh sets PYTHON and PYTHONPATH.
set -euo pipefail

# ci/gpu.sh reports the last line, and goes on.
unavailable() {
    echo "$1"
    exit 77
}

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
command -v compute-sanitizer >/dev/null || unavailable "compute-sanitizer is neither on PATH nor in CUDA_HOME"
# The package turns a refused API call into an exception, which is the tests' to judge.
sanitizer=(compute-sanitizer --error-exitcode 1 --report-api-errors no)

status=0
trial=$("${sanitizer[@]}" --tool memcheck "$PYTHON" -m ci.gpu.smoke 2>&1) || status=1
echo "$trial"
refusal='^=+ .*(Device not supported|debugging features are disabled|Failed to initialize|injection library)'
if reason=$(grep -E -m 1 "$refusal" <<<"$trial"); then
    unavailable "compute-sanitizer refuses this card: ${reason##*= }"
fi

for tool in memcheck racecheck initcheck synccheck; do
    echo "-- $tool"
    "$(dirname "$0")/tests.sh" "${sanitizer[@]}" --tool "$tool" || {
        echo "-- $tool FAILED"
        status=1
    }
done
exit "$status"
