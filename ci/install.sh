#!/usr/bin/env bash
# Installs the checkout, editable, into the virtual environment, which is made if need be.
# usage: ci/install.sh EXTRAS [PIP_ARGUMENT ...]      EXTRAS is a list such as examples,test
source "$(dirname "$0")/common.sh"

(($#)) || die "usage: ci/install.sh EXTRAS [PIP_ARGUMENT ...]"
cuda=$(cuda_extra)
extras=$cuda,$1

# A second run with the same wishes needs no network.
stamp=$VENV/.ep-cuda-$extras
wishes=$(echo "$ROOT" && cat pyproject.toml)
[[ -f $stamp && $(<"$stamp") == "$wishes" ]] && exit

make_venv "$VENV"
# CuPy's builds for CUDA 12 and 13 would overwrite each other's files.
for build in "$VENV"/lib/python*/site-packages/cupy_cuda*.dist-info; do
    if [[ -e $build && ${build##*/} != cupy_"$cuda"x-* ]]; then
        die "$VENV holds a CuPy that is not for $cuda. Delete it, or set EP_CUDA_VENV to another place."
    fi
done
echo "Installing ep-cuda[$extras] into $VENV" >&2
"$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".[$extras]" "${@:2}"
echo "$wishes" >"$stamp"
