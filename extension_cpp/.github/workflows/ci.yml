# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

env:
  # Where pip gets Opwright, which is not on PyPI: a wheel's URL, or git+ and a repository's URL.
  OPWRIGHT_SOURCE: ""

jobs:
  # This runner has no nvcc, so the wheel has CPU kernels only. To emulate the CUDA ones, install
  # Opwright in the job that tests.
  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install build abi3audit torch-abi-audit
      - run: python -m build
      # [audit]
      - name: Audit the wheel against the stable ABIs of Python and of torch
        run: |
          abi3audit --strict dist/*.whl
          python -m zipfile --extract dist/*.whl build/unpacked
          torch-abi-audit --check torch build/unpacked/extension_cpp
      # [/audit]
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist

  # The same file, on the oldest and the newest torch.
  test:
    needs: wheel
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "torch==2.11.*" }
          - { python: "3.13", torch: "torch" }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: pip install "${{ matrix.torch }}" "$(ls dist/*.whl)[test]"
      - if: env.OPWRIGHT_SOURCE != ''
        run: pip install "opwright @ $OPWRIGHT_SOURCE"
      - if: env.OPWRIGHT_SOURCE == ''
        run: echo "::warning::To run Opwright's audit, fill in OPWRIGHT_SOURCE in .github/workflows/ci.yml."
      - run: pytest
