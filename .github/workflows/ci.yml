name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:  # also runs the quick profile, and uploads its figures

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test

  workshop:  # as a learner does it, with no make
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      LAYOUTREPRO_DEVICE: cpu
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install ".[workshop]"
      - run: layoutrepro workshop lessons
      - working-directory: lessons
        run: |
          papermill ../nbs/workshop/solutions/layout.ipynb layout-solved.ipynb -k python3
          papermill ../nbs/workshop/solutions/tables.ipynb tables-solved.ipynb -k python3
          layoutrepro classify ../figures/layout_dataset_clean.png
          layoutrepro reproduce --profile smoke

  reproduce:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make reproduce PROFILE=quick
      - uses: actions/upload-artifact@v4
        with:
          name: figures
          path: |
            runs/quick/figures
            runs/quick/ledger.csv
          if-no-files-found: error
