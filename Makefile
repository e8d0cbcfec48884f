VENV ?= .venv
PYTHON ?= python3
# The release that the project is tested with. The package itself accepts 2.11 and later.
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: quickstart test test-quick test-all check benchmark parity gpu

quickstart: $(VENV)/installed
	$(BIN)/torchrun --standalone --nproc-per-node 2 examples/quickstart.py

# Two at a time, since many tests wait: for a deadline, or for another rank.
test: $(VENV)/installed
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m "not exhaustive"

test-quick: $(VENV)/installed
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m "not slow and not exhaustive"

test-all: $(VENV)/installed
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

check: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/installed
	$(BIN)/pip install --quiet "$(TORCH)" trl==1.20.0 matplotlib
	$(BIN)/python -m benchmarks.speed --chart docs/speed.svg $(FLAGS)

# PPO is compared with TRL 0.11, which needs an older transformers and so an environment of its own.
parity: $(VENV)/installed
	$(BIN)/pip install --quiet "$(TORCH)" trl==1.20.0
	$(PYTHON) -m venv $(VENV)/trl-0.11
	$(VENV)/trl-0.11/bin/pip install --quiet "$(TORCH)"
	$(VENV)/trl-0.11/bin/pip install --quiet trl==0.11.4 transformers==4.45.2 "accelerate<1.2" rich
	$(BIN)/python -m benchmarks.parity --ppo $(VENV)/trl-0.11/bin/python

# Installs nothing, so that it runs offline: it takes the Python that has your GPU's torch.
gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(PARTS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
