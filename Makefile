# VENV is the environment to use. It is created, with PYTHON, if it does not exist.
VENV ?= .venv
PYTHON ?= python3
PORT ?= 8000
MINUTES ?= 10
# How many processes run the tests. Each needs about 2 GB.
JOBS ?= 2

ifeq ($(OS),Windows_NT)
$(error Opwright does not build on Windows itself. Run make in WSL, the Windows Subsystem for Linux)
endif

PY = "$(VENV)/bin/python"
TEMPLATES = extension_cpp extension_triton extension_aten
# tests/examples sets TRITON_INTERPRET for its whole process, so it is a suite of its own.
SUITES = tests/examples tests
WORKFLOWS = .github/workflows/*.yml extension_*/.github/workflows/*.yml
NATIVE = find benchmarks docs extension_cpp extension_aten src tests -name build -prune -o -type f \
	\( -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \)

# The compiler's caches stay on, as they are for users. They do not notice an edit to an operator
# that a test or a lesson defines, so each run of make has its own entries.
export TORCH_COMPILE_CACHE_KEY_TAG := make-$(shell date +%s)
# The graphs here are small, and a pool of compile workers would import torch once more each.
export TORCHINDUCTOR_COMPILE_THREADS ?= 1
# Hundreds of processes import torch here. See start_python_sooner in scripts/prepare.py.
html test check: export OPWRIGHT_COLLECT_RARELY = 1
# Each page runs in a fork, and macOS may otherwise end a fork that uses a system framework.
export OBJC_DISABLE_INITIALIZE_FORK_SAFETY = YES

# Runs the tests that the marker expression $(2) selects in each suite of $(1), with $(3) workers. The
# tests of one file share their builds, so they stay in one process. OpenMP's idle threads must
# sleep, or they take the others' cores.
PYTEST = for suite in $(1); do echo "== $$suite"; \
	OMP_WAIT_POLICY=PASSIVE $(PY) -m pytest -q -n $(3) --dist loadfile -m "$(2)" $$suite \
	|| status=1; done

.PHONY: help html test check lint bench matrix gpu-check serve clean environment extensions
.NOTPARALLEL:

help: ## show this list
	@sed -n 's/^\([a-z-]*\):.* ## \(.*\)/\1:\2/p' Makefile | awk -F: '{printf "make %-10s %s\n", $$1, $$2}'
	@echo
	@echo "VENV=path uses an environment that you already have. USE_CUDA=0 or 1 and DEBUG=1 reach the build."
	@echo "JOBS=8 runs the tests in that many processes. EXHAUSTIVE=1 adds the long replays."

html: extensions ## build the extensions, run the tutorials, write _build/html (PAGE=name runs one page)
	@# Sphinx forgets a warning about a file that it does not read again, so start afresh after a failure.
	@if [ -f _build/html.ok ]; then rm _build/html.ok; else rm -rf _build/doctrees; fi
	@$(PY) -m sphinx -W -a -b html -d _build/doctrees -D page="$(PAGE)" . _build/html
	@touch _build/html.ok

# The site's build has run the templates' kernel tests and audits, provided that it was whole.
test: override PAGE =
test: html ## the same, then the other tests
	@status=0; $(call PYTEST,$(TEMPLATES),not (kernel or audit),0); \
	$(call PYTEST,$(SUITES),$(if $(filter 1,$(EXHAUSTIVE)),,not exhaustive),$(JOBS)); exit $$status

check: lint extensions ## lint and the quick tests, with no site
	@status=0; $(call PYTEST,$(TEMPLATES) $(SUITES),not (slow or audit),$(JOBS)); exit $$status

lint: environment ## ruff, mypy, clang-format, and actionlint if it is on PATH
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	@for template in extension_cpp extension_aten; do \
		$(PY) -m mypy --scripts-are-modules $$template/*.py || exit 1; \
	done
	$(NATIVE) -exec "$(VENV)/bin/clang-format" --dry-run -Werror {} +
	@if command -v actionlint >/dev/null; then echo actionlint; actionlint $(WORKFLOWS); \
	else echo "The workflows were not checked, because actionlint is not on PATH."; fi

bench: extensions ## time the kernels beside eager PyTorch and Inductor, into _build/bench
	@$(PY) -m benchmarks --out _build/bench
	@$(PY) -m benchmarks.emulator
	@$(PY) -m benchmarks.builds
	@$(PY) -m benchmarks.audit

matrix: environment ## build and test on other releases, compilers and machines (slow; ROWS=names runs some)
	@$(PY) -m scripts.matrix $(ROWS)

gpu-check: ## on a GPU, test and time the kernels, going on from the last run (PHASES=names, MINUTES=10)
	@if [ -x $(PY) ] && [ "$(origin PYTHON)" = file ]; then python=$(PY); else python="$(PYTHON)"; fi; \
	"$$python" -m scripts.gpu_check --minutes $(MINUTES) $(PHASES)

serve: html ## build the site and serve it on localhost (PORT=8000)
	@$(PY) -m http.server $(PORT) --bind 127.0.0.1 --directory _build/html

clean: ## remove everything that was built, but keep the environment
	rm -rf _build course sg_execution_times.rst extension_*/build
	find extension_*/src \( -name '*.so' -o -name _build_info.json \) -delete

environment:
	@python="$(PYTHON)"; if [ -x $(PY) ]; then python=$(PY); fi; \
	"$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "error: Python 3.11 or later is needed, but $$python is older or missing. Set PYTHON or VENV." >&2; \
		exit 1; }; \
	"$$python" -m scripts.prepare environment "$(VENV)"

extensions: environment
	@$(PY) -m scripts.prepare extensions "$(VENV)"
