# Support file: `opwright update` replaces it, unless you have edited it.
name: CI

on: [push, pull_request]

permissions:
  contents: read

env:
  # Where pip gets Opwright, which is not on PyPI: a wheel's URL, or git+<repository URL>.
  OPWRIGHT_SOURCE: ""

jobs:
  wheel:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian 12. A wheel built on a newer OS runs on fewer systems.
    env:
      USE_CUDA: "1"
      CUDA_HOME: /usr/local/lib/python3.11/site-packages/nvidia/cu13
    steps:
      - uses: actions/checkout@v7
      # Compiling needs no GPU. This torch uses CUDA 13.0, and pip picks the nvcc that goes with it.
      - run: |
          pip install "torch==2.11.*" "cuda-toolkit[nvcc,nvvm,crt,cccl]" "setuptools>=77" ninja
          pip install auditwheel patchelf twine pytest numpy build abi3audit torch-abi-audit
          ln -s libcudart.so.13 "$CUDA_HOME/lib/libcudart.so" # the name that the linker looks for
      - run: python make_wheel.py -m "not slow"
      - run: python -m build --sdist --no-isolation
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

  # Test that one wheel on the oldest and the newest torch. A test fails if the CUDA kernels do not
  # load, which will happen once torch moves to another major version of CUDA.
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
      - run: set -o pipefail; pytest | tee pytest.log
      - name: Publish no kernel that has never run
        if: startsWith(github.ref, 'refs/tags/v')
        run: |
          if ! grep -qx "Not run by any test that passed: none" pytest.log; then
            echo "::error::The tests do not report that they ran all CUDA kernels. Without a GPU they run only in Opwright's emulator: fill in OPWRIGHT_SOURCE."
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
