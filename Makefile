PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
VLLM_FIXTURE := fixtures/captures/vllm-0.30-store
NEWEST_VLLM := 0.36.0

.PHONY: benchmark demo engines gate test test-browser test-engines test-models test-package test-slow test-upgrade lint

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dask,dev,model,runtime]'
	touch $@

demo: $(READY)
	rm -rf build/demo
	mkdir -p build/demo
	$(BIN)/kvaudit demo build/demo/runtime
	@# The fixture is poisoned, so the scan has to exit 1.
	$(BIN)/kvaudit scan $(VLLM_FIXTURE)/store --requests $(VLLM_FIXTURE)/requests.jsonl; test $$? -eq 1
	$(BIN)/kvaudit migrate $(VLLM_FIXTURE)/store --requests $(VLLM_FIXTURE)/requests.jsonl \
		--to vllm@0.31 --trust-log --out build/demo/vllm
	$(BIN)/kvaudit scan build/demo/vllm --requests $(VLLM_FIXTURE)/requests.jsonl

test: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal -m slow

test-browser: $(READY)
	$(BIN)/pytest -q -m browser

test-models: $(READY)
	$(BIN)/pytest -q -m 'download and not engines'

test-package: $(READY)
	$(BIN)/pytest -q -m package

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(TRACE)

gate: $(READY)
	$(BIN)/kvaudit check trtllm-v2-scope --lock fixtures/locks/version-1.lock

engines: $(READY)
	$(BIN)/python -m tests.engines.real.install

test-engines: engines
	$(BIN)/pytest -q -rs -m engines

test-upgrade: $(READY)
	$(BIN)/python -m tests.engines.real.install vllm-$(NEWEST_VLLM)
	$(BIN)/pytest -q -m engines -k $(NEWEST_VLLM) tests/engines/real/test_vllm_upgrade.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
