#!/usr/bin/env bash
# Installs ep-cuda as a user would, from a wheel and from a git URL, and runs the example and the tests on each.
# The wheel is built from the working tree; the git URL gives the last commit.
# usage: ci/package.sh [PYTEST_ARGUMENT ...]
source "$(dirname "$0")/common.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
package="ep-cuda[$(cuda_extra),examples,test]"

# Building in a copy keeps a stale build/ out of the wheel.
mkdir "$scratch/wheel"
git ls-files -z --cached --others --exclude-standard |
    tar -c --null --ignore-failed-read -T - | tar -x -C "$scratch/wheel"
mkdir "$scratch/git"
git archive HEAD | tar -x -C "$scratch/git"

# try_installed NAME URL [PYTEST_ARGUMENT ...]
try_installed() (
    local venv=$scratch/$1-venv
    echo "== Installing from $2"
    make_venv "$venv"
    "$venv/bin/python" -m pip install --quiet "$package @ $2"
    cd "$scratch/$1"
    # With the sources gone, the tests can import only what was installed.
    rm -rf ep_cuda kernels registry build ./*.egg-info
    "$venv/bin/python" -m ep_cuda.examples.embed
    pytest_on_all_cores "$venv" -m "not checkout" "${@:3}"
)

make_venv "$scratch/wheel-venv"
"$scratch/wheel-venv/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch/dist" "$scratch/wheel"
wheels=("$scratch"/dist/*.whl)
try_installed wheel "file://${wheels[0]}" "$@"
# Older versions of pip refuse a URL without a host.
try_installed git "git+file://localhost${ROOT// /%20}@$(git rev-parse HEAD)" "$@"
