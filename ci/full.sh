#!/usr/bin/env bash
# The slow checks that need no GPU. Every stage runs, whatever became of the one before.
# usage: ci/full.sh [STAGE ...] [-- PYTEST_ARGUMENT ...]
# shellcheck disable=SC2317,SC2329 # the stages are called by name
source "$(dirname "$0")/common.sh"

STAGES=(workflows sweeps restored workloads classical clients server cubins nvrtc12 oldest package)

stage_workflows() {
    local tools=$VENV-tools
    PATH=$PATH:$tools/bin
    if ! command -v actionlint >/dev/null || ! command -v shellcheck >/dev/null; then
        command -v micromamba >/dev/null || die "Put actionlint and shellcheck, or micromamba, on PATH."
        micromamba create --quiet --yes --prefix "$tools" --channel conda-forge actionlint shellcheck
    fi
    actionlint .github/workflows/*.yml
    shellcheck --external-sources --source-path=ci .ci/run ci/*.sh ci/gpu/*.sh
}

stage_sweeps() {
    EP_CUDA_VENV=$VENV ci/install.sh test,triton,disassembly
    pytest_on_all_cores "$VENV" --full "$@"
}

# The usual tests of models, on analyses that were stored as the model cache does and read back.
stage_restored() {
    EP_CUDA_VENV=$VENV ci/test.sh --restored tests/{counts,executor,fusion,generation,loops,modelopt,ops,precision,qdq,vision} "$@"
}

stage_workloads() {
    local venv=$VENV-workloads
    EP_CUDA_VENV=$venv ci/install.sh test,workloads,chart
    "$venv/bin/python" -m pip install --quiet --no-deps silero-vad # for its model file alone
    "$venv/bin/python" -m pytest --workloads tests/workloads "$@"
}

stage_classical() {
    local venv=$VENV-classical
    EP_CUDA_VENV=$venv ci/install.sh test,classical
    pytest_on_all_cores "$venv" --workloads tests/classical "$@"
}

stage_clients() {
    local venv=$VENV-clients
    EP_CUDA_VENV=$venv ci/install.sh test,clients,ray
    "$venv/bin/python" -m pytest --clients -m client --ignore-glob='*/test_server*' "$@"
}

stage_server() {
    local venv=$VENV-server
    EP_CUDA_VENV=$venv ci/install.sh test,server
    "$venv/bin/python" -m pytest --clients tests/clients/test_server*.py "$@"
}

stage_cubins() {
    EP_CUDA_VENV=$VENV ci/test.sh --full --cubins "$@"
}

stage_nvrtc12() {
    export EP_CUDA_EXTRA=cuda12 EP_CUDA_VENV=$VENV-cuda12
    ci/test.sh --full --cubins "$@"
    ci/test.sh "$@"
}

stage_oldest() {
    local cuda venv
    for cuda in cuda12 cuda13; do
        venv=$VENV-oldest-$cuda
        make_venv "$venv"
        "$venv/bin/python" ci/floors.py pyproject.toml >"$venv/floors.txt"
        EP_CUDA_EXTRA=$cuda EP_CUDA_VENV=$venv ci/install.sh test --constraint "$venv/floors.txt"
        pytest_on_all_cores "$venv" "$@"
    done
}

stage_package() {
    ci/package.sh "$@"
}

chosen=()
while (($#)) && [[ $1 != -- ]]; do
    [[ " ${STAGES[*]} " == *" $1 "* ]] || die "usage: ci/full.sh [STAGE ...] [-- PYTEST_ARGUMENT ...]; stages: ${STAGES[*]}"
    chosen+=("$1")
    shift
done
(($# == 0)) || shift
((${#chosen[@]})) || chosen=("${STAGES[@]}")

summary=() status=0
for stage in "${chosen[@]}"; do
    echo "== $stage"
    started=$SECONDS
    # Not `stage || ...`: under a condition, bash would ignore failures inside the function.
    set +e
    (
        set -e
        "stage_$stage" "$@"
    )
    code=$?
    set -e
    verdict=passed
    ((code == 0)) || verdict=FAILED status=1
    summary+=("$stage: $verdict ($((SECONDS - started)) s)")
done
printf '%s\n' "" "${summary[@]}"
exit "$status"
