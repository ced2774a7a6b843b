PYTHON ?= python3
VENV ?= .venv
DEMO ?= build/demo

INSTALLED := $(VENV)/.csrun-installed
INSTALLED_DEV := $(VENV)/.csrun-installed-dev
PIP_INSTALL := "$(VENV)/bin/python" -m pip install --disable-pip-version-check --constraint constraints.txt
PYTEST := "$(VENV)/bin/python" -m pytest --numprocesses 2 --dist loadgroup
MODEL := modelzoo/fc_mnist/pytorch
ACTIVATE := export PATH="$(abspath $(VENV))/bin:$$PATH"

.PHONY: help install demo test test-quick chaos architectures lint docs bench

help:
	@echo "make demo        validate, compile, train and evaluate a small model in $(DEMO)"
	@echo "make test-quick  run the fast tests, which need no container or cluster"
	@echo "make test        run all tests; ARGS='...' goes to pytest"
	@echo "make chaos       kill jobs at random, then try every other fault; ARGS='--seed 1 --kills 20'"
	@echo "make architectures  train about a hundred transformers models, and compare with plain PyTorch"
	@echo "make lint        run ruff, mypy and import-linter"
	@echo "make docs        rewrite the tables of docs/params.md from the config classes"
	@echo "make bench       compare with stock PyTorch; ARGS=--help lists the flags"
	@echo "make install     make $(VENV) with the development tools, as all but the demo do first"

install: $(INSTALLED_DEV)

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("csrun needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)"

$(INSTALLED): setup.cfg constraints.txt $(wildcard bin/*) | $(VENV)/bin/pip
	$(PIP_INSTALL) --editable .
	touch "$@"

$(INSTALLED_DEV): setup.cfg constraints.txt $(wildcard bin/*) | $(VENV)/bin/pip
	$(PIP_INSTALL) --editable '.[dev]'
	touch "$(INSTALLED)" "$@"

# Shows a command as a user would type it, and runs it in the demo's folder.
step = @printf '\n$$ %s\n' '$(1)' && $(ACTIVATE) && cd "$(DEMO)" && $(1)

demo: $(INSTALLED)
	@mkdir -p "$(DEMO)/configs"
	@rm -rf "$(DEMO)/model_dir"
	@cp $(MODEL)/*.py "$(DEMO)"
	@cp $(MODEL)/configs/params_three_stages.yaml "$(DEMO)/configs/params.yaml"
	$(call step,test -f data/train-labels-idx1-ubyte || python prepare_data.py --sample)
	$(call step,csrun_cpu python-pt run.py --validate_only)
	$(call step,csrun_cpu python-pt run.py --mode train --compile_only)
	$(call step,csrun_wse python-pt run.py --mode train)
	$(call step,csrun_wse python-pt run.py --mode eval)
	@awk '/Metric: accuracy/ { printf "\nAccuracy on the test digits: %.1f%%\n", 100 * $$NF }' "$(DEMO)/model_dir/eval/run.log"
	@echo "Results: $(DEMO)/model_dir (report.html, checkpoints, logs, performance.json, cs_*/placement.svg)"

test: $(INSTALLED_DEV)
	$(PYTEST) $(ARGS)

test-quick: $(INSTALLED_DEV)
	$(PYTEST) -m 'not slow' $(ARGS)

chaos: $(INSTALLED_DEV)
	"$(VENV)/bin/python" -m tests.chaos.kills $(ARGS)
	"$(VENV)/bin/python" -m pytest --numprocesses 2 --verbose tests/chaos/faults.py

architectures: $(INSTALLED_DEV)
	"$(VENV)/bin/python" -m tests.architectures.sweep $(ARGS)

lint: $(INSTALLED_DEV)
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"
	"$(VENV)/bin/lint-imports"

docs: $(INSTALLED_DEV)
	"$(VENV)/bin/python" docs/write_params.py

bench: $(INSTALLED_DEV)
	"$(VENV)/bin/python" -m benchmarks $(ARGS)
