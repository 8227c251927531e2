# Builds the sdist, and a wheel and a relocatable archive for each host. On a Mac, it then links and runs test programs.
name: build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install build && python -m build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  binaries:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-26, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/micromamba-bin/micromamba
      - name: Build the wheel
        uses: pypa/cibuildwheel@v4.4.0
        with:
          output-dir: dist
      - name: Build and start the archive
        run: |
          PATH=$RUNNER_TEMP/micromamba-bin:$PATH python -m archive_build --wheel dist/*.whl
          tar -C "$RUNNER_TEMP" -xf dist/*.tar.gz
          "$RUNNER_TEMP/probelink/bin/ld64.probelink" --help
      - uses: actions/upload-artifact@v7
        with:
          name: binaries-${{ matrix.runner }}
          path: dist/
          if-no-files-found: error

  macos-programs:
    needs: binaries
    if: ${{ !cancelled() }} # a failure on one host must not hide the results of the others
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-26, macos-15-intel]
        installation: [wheel, archive]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/download-artifact@v8
        with:
          name: binaries-${{ matrix.runner }}
          path: dist
      - if: matrix.installation == 'wheel'
        run: python -m venv "$RUNNER_TEMP/probelink" && "$RUNNER_TEMP/probelink/bin/pip" install dist/*.whl
      - if: matrix.installation == 'archive'
        run: tar -C "$RUNNER_TEMP" -xf dist/*.tar.gz
      - name: Link the programs, verify their signatures and run them
        run: python -m testkit.macos_programs "$RUNNER_TEMP/probelink/bin"
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: programs-${{ matrix.runner }}-${{ matrix.installation }}
          path: build/macos-programs
