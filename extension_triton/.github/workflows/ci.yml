# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

env:
  # Where pip gets Opwright, which is not on PyPI: a wheel's URL, or git+<repository URL>.
  OPWRIGHT_SOURCE: ""

jobs:
  # Nothing is compiled, so one wheel works on every system and needs no `auditwheel repair`.
  dist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install build twine
      - run: python -m build
      - run: twine check --strict dist/*
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist

  # This runner has no GPU: the tests interpret the kernels, and compile them for real GPUs.
  test:
    needs: dist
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
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: pip install "${{ matrix.torch }}" "$(ls dist/*.whl)[test]"
      - if: env.OPWRIGHT_SOURCE != ''
        run: pip install "opwright @ $OPWRIGHT_SOURCE"
      - if: env.OPWRIGHT_SOURCE == ''
        run: echo "::warning::To run Opwright's audit, fill in OPWRIGHT_SOURCE in .github/workflows/ci.yml."
      - run: set -o pipefail; pytest | tee pytest.log
      - name: Publish no kernel that has never run
        if: startsWith(github.ref, 'refs/tags/v')
        run: |
          if ! grep -qx "Not run by any test that passed: none" pytest.log; then
            echo "::error::The tests do not report that they ran all Triton kernels. Add a test that launches them."
            exit 1
          fi

  # Pushing a tag such as v0.1.0 publishes, once PyPI lists this workflow as a trusted publisher.
  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: Check that the tag names the version in pyproject.toml
        run: ls dist/*-"${GITHUB_REF_NAME#v}".tar.gz
      - uses: pypa/gh-action-pypi-publish@release/v1
