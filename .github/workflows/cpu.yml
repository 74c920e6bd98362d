name: CPU

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      full:
        description: Also run the slow checks
        type: boolean

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ci/lint.sh
        if: matrix.python == '3.11'
      - run: ci/test.sh

  full:
    if: inputs.full
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        stage: [workflows, sweeps, restored, workloads, classical, clients, server, cubins, nvrtc12, oldest, package]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.stage == 'workflows'
      - run: ci/full.sh ${{ matrix.stage }}
