# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

env:
  # Where pip gets Opwright, which is not on PyPI: a wheel's URL, or git+ and a repository's URL.
  OPWRIGHT_SOURCE: ""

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
      - if: env.OPWRIGHT_SOURCE != ''
        run: pip install "opwright @ $OPWRIGHT_SOURCE"
      - if: env.OPWRIGHT_SOURCE == ''
        run: echo "::warning::To run Opwright's audit, fill in OPWRIGHT_SOURCE in .github/workflows/ci.yml."
      - run: pytest
