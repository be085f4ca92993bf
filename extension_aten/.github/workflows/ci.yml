# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # The library works only with the torch that built it, so each release gets its own build.
        torch: ["torch==2.11.*", "torch"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install "${{ matrix.torch }}" "setuptools>=77" ninja
      - run: pip install --no-build-isolation ".[test]"
      - run: pytest
