PYTHON ?= python3
BIN := .venv/bin
INSTALL_PART := PYTHON=$(PYTHON) bash scripts/install-part.sh
export PATH := $(PATH):$(CURDIR)/.parts/bin

.PHONY: help install demo engine test test-install test-image test-vllm lint format monitoring fuzz bench

help:  ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-16s %s\n", $$1, $$2}' Makefile

install: .venv/package.stamp  ## install the tailgate command into .venv

demo: .venv/package.stamp  ## a hidden fault in a simulated fleet, and its diagnosis
	@$(BIN)/tailgate demo $(ARGS)

engine:  ## serve a small real model as `smol` on 127.0.0.1:8000
	@$(INSTALL_PART) llama model
	.parts/bin/llama-server --model .parts/model/smol.gguf --alias smol --host 127.0.0.1 \
		--port 8000 --ctx-size 4096 --parallel 2 --metrics --offline --no-ui

test: .venv/dev.stamp  ## all tests; those that need an absent real part skip
	$(BIN)/pytest $(ARGS)

test-install:  ## install the last commit from a wheel and from its git URL, and use each
	@PYTHON=$(PYTHON) bash scripts/test-install.sh

test-image:  ## build the image with Docker or buildah, and stream through it
	@BASE=$(BASE) bash scripts/test-image.sh

test-vllm: .venv/dev.stamp  ## the engine tests against real vLLM, on the CPU
	@$(INSTALL_PART) testmodel vllm
	TAILGATE_TEST_ENGINE=vllm REQUIRE_REAL_PARTS=1 $(BIN)/pytest tests/real/test_engine*.py $(ARGS)

lint: .venv/dev.stamp  ## ruff, mypy and the import rules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/dev.stamp  ## let ruff fix what it can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

monitoring: .venv/dev.stamp  ## write the dashboards, alert rules, runbooks and values schema anew
	$(BIN)/python -m monitoring
	$(BIN)/python scripts/chart_schema.py

fuzz: .venv/dev.stamp  ## fuzz the parsers, the client and the data port, 30 s a target
	@$(BIN)/pip install --quiet atheris==3.0.0
	@$(BIN)/python -m fuzz $(ARGS)

PARTS_overhead := nginx router litellm
PARTS_overload := router
PARTS_routing := router
PARTS_vllm := vllm
bench: .venv/dev.stamp  ## one benchmark: NAME=overhead ARGS=--help. Without NAME, their names
	@$(INSTALL_PART) $(PARTS_$(NAME))
	@PATH="$(CURDIR)/.parts/bin:$$PATH" $(BIN)/python -m benchmarks $(or $(NAME),--help) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "tailgate needs Python 3.11 or newer: try make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/package.stamp: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	@touch $@

.venv/dev.stamp: .venv/package.stamp
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@touch $@
