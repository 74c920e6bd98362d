# shellcheck shell=bash
# Sourced by the other scripts. It moves to the root of the checkout.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${EP_CUDA_VENV:-$ROOT/.venv}
[[ $VENV == /* ]] || VENV=$PWD/$VENV
VENV=${VENV%/}
cd "$ROOT"

die() {
    echo "$*" >&2
    exit 1
}

find_python() {
    local name names=(python3 python python3.14 python3.13 python3.12 python3.11)
    [[ -z ${PYTHON:-} ]] || names=("$PYTHON")
    for name in "${names[@]}"; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            command -v "$name"
            return
        fi
    done
    die "ep-cuda needs Python 3.11 or newer, and found none among: ${names[*]}. Set PYTHON to one."
}

make_venv() {
    local python
    [[ -x $1/bin/pip ]] && return
    python=$(find_python) || exit
    "$python" -m venv "$1" || die "Could not create $1. On Debian and Ubuntu, install python3-venv."
}

# CUDA 13 needs driver 580. Without a driver NVRTC only feeds the emulator, and the newest will do.
cuda_extra() {
    local driver
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || true
    if [[ -n ${EP_CUDA_EXTRA:-} ]]; then
        echo "$EP_CUDA_EXTRA"
    elif [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then
        echo cuda12
    else
        echo cuda13
    fi
}

# pytest_on_all_cores VENV [ARGUMENT ...]
pytest_on_all_cores() {
    "$1/bin/python" -m pytest -n logical --dist worksteal "${@:2}"
}
