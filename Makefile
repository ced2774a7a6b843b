PYTHON ?= python3
VENV ?= .venv
DEMO ?= build/demo

INSTALLED := $(VENV)/.csrun-installed
MODEL := modelzoo/fc_mnist/pytorch
ACTIVATE := export PATH="$(abspath $(VENV))/bin:$$PATH"

.PHONY: help install demo test chaos lint docs bench

help:
	@echo "make demo     validate, compile, train and evaluate a small model in $(DEMO)"
	@echo "make test     run the tests; ARGS='...' goes to pytest"
	@echo "make chaos    kill jobs at random, then try every other fault; ARGS='--seed 1 --kills 20'"
	@echo "make lint     run ruff, mypy and import-linter"
	@echo "make docs     rewrite the tables of docs/params.md from the config classes"
	@echo "make bench    compare with stock PyTorch; ARGS=--help lists the flags"
	@echo "make install  only make $(VENV), as each of the others does first"

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt $(wildcard bin/*)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("csrun needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(VENV)/bin/python" -m pip install --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch "$@"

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

test: $(INSTALLED)
	"$(VENV)/bin/python" -m pytest --numprocesses 2 --dist loadgroup $(ARGS)

chaos: $(INSTALLED)
	"$(VENV)/bin/python" -m tests.chaos.kills $(ARGS)
	"$(VENV)/bin/python" -m pytest --numprocesses 2 --verbose tests/chaos/faults.py

lint: $(INSTALLED)
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"
	"$(VENV)/bin/lint-imports"

docs: $(INSTALLED)
	"$(VENV)/bin/python" docs/write_params.py

bench: $(INSTALLED)
	"$(VENV)/bin/python" -m benchmarks $(ARGS)
