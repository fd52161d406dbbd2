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
          python-version: "3.11"
      - run: make test

  reproduce:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make reproduce PROFILE=quick
      - uses: actions/upload-artifact@v4
        with:
          name: figures
          path: |
            runs/quick/figures
            runs/quick/ledger.csv
          if-no-files-found: error
