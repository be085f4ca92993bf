# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

env:
  # Where pip gets Opwright, which is not on PyPI: a wheel's URL, or git+<repository URL>.
  OPWRIGHT_SOURCE: ""

jobs:
  # Build only an sdist: a wheel would need one torch release, but pip would install it with any.
  dist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install build twine
      - run: python -m build --sdist
      - run: twine check --strict dist/*
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist

  test:
    needs: dist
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
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: pip install "${{ matrix.torch }}" "setuptools>=77" ninja
      - run: pip install --no-build-isolation "$(ls dist/*.tar.gz)[test]"
      - if: env.OPWRIGHT_SOURCE != ''
        run: pip install "opwright @ $OPWRIGHT_SOURCE"
      - if: env.OPWRIGHT_SOURCE == ''
        run: echo "::warning::To run Opwright's audit, fill in OPWRIGHT_SOURCE in .github/workflows/ci.yml."
      - run: pytest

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
