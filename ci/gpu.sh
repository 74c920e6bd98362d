#!/usr/bin/env bash
# Tests and measures on an NVIDIA GPU, offline, from a checkout that need not be installed.
# usage: ci/gpu.sh --out DIR [smoke] [tests] [sanitizer] [bench]
caller=$PWD
source "$(dirname "$0")/common.sh"

STAGES=(smoke tests sanitizer bench)
# The stages divide what is left of the budget in these proportions, so one that runs alone has all of it.
declare -A SHARES=([smoke]=1 [tests]=4 [sanitizer]=3 [bench]=4)
BUDGET_SECONDS=${EP_CUDA_GPU_SECONDS:-570}
UNAVAILABLE=77 # the status of a stage whose tool cannot run here

usage() {
    die "usage: ci/gpu.sh --out DIR [STAGE ...]; stages: ${STAGES[*]}"
}

out='' chosen=()
while (($#)); do
    if [[ $1 == --out && $# -gt 1 ]]; then
        out=$2
        shift
    elif [[ " ${STAGES[*]} " == *" $1 "* ]]; then
        chosen+=("$1")
    else
        usage
    fi
    shift
done
[[ -n $out ]] || usage
[[ $out == /* ]] || out=$caller/$out
((${#chosen[@]})) || chosen=("${STAGES[@]}")
[[ $BUDGET_SECONDS =~ ^[1-9][0-9]*$ ]] || die "EP_CUDA_GPU_SECONDS must be a whole number of seconds."
mkdir -p "$out"

[[ -z ${PYTHON:-} && -x $VENV/bin/python ]] && PYTHON=$VENV/bin/python
PYTHON=$(find_python)
export PYTHON PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if ! gpu=$(timeout 60 "$PYTHON" -m ci.gpu.probe 2>&1); then
    printf '%s\n' "FAILED: ci/gpu.sh needs a usable NVIDIA GPU, and nothing was run." "$gpu" |
        tee "$out/summary.txt" >&2
    exit 1
fi
echo "GPU: $gpu" | tee "$out/summary.txt"

# run_stage STAGE SECONDS
run_stage() {
    local command
    case $1 in
    smoke) command=("$PYTHON" -m ci.gpu.smoke) ;;
    tests) command=(ci/gpu/tests.sh) ;;
    sanitizer) command=(ci/gpu/sanitizer.sh) ;;
    bench) command=("$PYTHON" -m bench --missing --out "$out") ;;
    esac
    timeout --kill-after=5 "$2" "${command[@]}" </dev/null 2>&1 | tee "$out/$1.log"
}

shares_left=0 passed=0 failed=0
for stage in "${chosen[@]}"; do
    shares_left=$((shares_left + SHARES[$stage]))
done
for stage in "${chosen[@]}"; do
    limit=$(((BUDGET_SECONDS - SECONDS) * SHARES[$stage] / shares_left))
    ((limit > 0)) || limit=1 # to timeout, 0 means no limit
    shares_left=$((shares_left - SHARES[$stage]))
    echo "== $stage, within $limit s"
    started=$SECONDS code=0
    run_stage "$stage" "$limit" || code=$?
    case $code in
    0) verdict=passed passed=$((passed + 1)) ;;
    "$UNAVAILABLE") verdict="NOT RUN: $(tail -n 1 "$out/$stage.log")" ;;
    124 | 137) verdict="FAILED: killed, or over its limit of $limit s" failed=$((failed + 1)) ;;
    *) verdict="FAILED with status $code" failed=$((failed + 1)) ;;
    esac
    echo "$stage: $verdict ($((SECONDS - started)) s)" >>"$out/summary.txt"
done

echo
cat "$out/summary.txt"
# A run in which nothing could run has shown nothing.
((failed == 0 && passed > 0))
