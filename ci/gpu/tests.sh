#!/usr/bin/env bash
# Runs the GPU tests that need no network. ci/gpu.sh sets PYTHON and PYTHONPATH.
# Compiling takes most of the time, so the tests are dealt out to one process for each core.
# usage: ci/gpu/tests.sh [WRAPPER ...]      under a wrapper, such as a sanitizer, only a sample runs
set -euo pipefail

MOST_SHARDS=16 # each holds a CUDA context
NO_TESTS=5     # pytest's status
shards=$(nproc)
((shards <= MOST_SHARDS)) || shards=$MOST_SHARDS
options=(-q --gpu -m "not download" -p ci.gpu.shards -p no:cacheprovider)
(($# == 0)) || options+=(--sample tests/ops)

logs=$(mktemp -d)
# Also when time runs out, so that the log shows how far each shard came.
trap 'tail -n +1 "$logs"/*; rm -rf "$logs"' EXIT
trap 'exit 143' TERM

processes=()
for ((shard = 0; shard < shards; shard++)); do
    "$@" "$PYTHON" -m pytest "${options[@]}" --shard "$shard/$shards" >"$logs/shard-$shard" 2>&1 &
    processes+=($!)
done

passed=0 failed=0
for process in "${processes[@]}"; do
    code=0
    wait "$process" || code=$?
    case $code in
    0) passed=$((passed + 1)) ;;
    "$NO_TESTS") ;;
    *) failed=$((failed + 1)) ;;
    esac
done
((failed == 0 && passed > 0))
