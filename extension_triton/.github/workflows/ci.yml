# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  # This runner has no GPU: the tests interpret the kernels, and compile them for real targets.
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.11.*", "torch"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install "${{ matrix.torch }}" ".[test]"
      - run: pytest
