PYTHON ?= python3
OUT ?= out
VENV := .venv/bin/python

.PHONY: demo test lint bench install-check gpu-check

demo: .venv/ready
	$(VENV) examples/demo.py

test: .venv/ready
	$(VENV) -m pytest -n 2 --dist worksteal

lint: .venv/ready
	$(VENV) -m ruff check .
	$(VENV) -m ruff format --check .
	$(VENV) -m mypy

bench: .venv/ready
	$(VENV) -m bench --out $(OUT)/bench

# Installs from a wheel and from a git URL, and runs each outside the checkout.
install-check: .venv/ready
	$(VENV) tests/check_install.py

# Needs no network: it uses $(PYTHON) and the CUDA toolkit as they are.
gpu-check:
	PYTHON=$(PYTHON) bash tests/gpu_check.sh $(OUT)

# PyTorch goes in first, so that a build of it for CUDA chooses its own Triton.
.venv/ready: setup.py pyproject.toml constraints.txt $(wildcard csrc/*)
	$(PYTHON) -m venv .venv
	$(VENV) -m pip install -q -r constraints.txt
	@echo "Building the CUDA extension, which takes a few minutes."
	$(VENV) -m pip install -q -c constraints.txt -e ".[test]"
	touch $@
