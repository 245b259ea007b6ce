# Each target first sets up what it needs, in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
ENVIRONMENTS := .environments

.PHONY: demo test lint bench soak environments

demo: .venv/demo
	$(BIN)/rankwatch demo

test: .venv/dev
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/dev $(ENVIRONMENTS)/peers/ready
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/dev
	$(BIN)/python -m benchmarks simulated_faults healthy_soak

# Old torch and the training frameworks, for the tests that skip without them. It needs micromamba.
environments: $(ENVIRONMENTS)/torch-1.12 $(ENVIRONMENTS)/torch-2.4 $(ENVIRONMENTS)/frameworks/ready

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e . numpy $$(grep ^torch requirements-dev.txt)
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(ENVIRONMENTS)/torch-1.12:
	micromamba create -y -q -p $(abspath $@) -c conda-forge python=3.10 pytorch-cpu=1.12 'numpy<2'

$(ENVIRONMENTS)/torch-2.4:
	micromamba create -y -q -p $(abspath $@) -c conda-forge python=3.8 pytorch-cpu=2.4 numpy

$(ENVIRONMENTS)/frameworks/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep ^torch requirements-dev.txt) \
		accelerate==1.16.0 deepspeed==0.20.4 lightning==2.6.6 'ray[train]==2.61.0'
	touch $@

$(ENVIRONMENTS)/peers/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep ^torch requirements-dev.txt) \
		numpy nvidia-resiliency-ext==0.4.1 probing==0.2.4
	touch $@
