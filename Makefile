PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
VLLM_FIXTURE := fixtures/captures/vllm-0.30-store
SANITIZED := build/sanitized
NEWEST_VLLM := 0.36.0

.PHONY: benchmark demo engines gate test test-browser test-engines test-kernel test-models test-package test-slow test-upgrade lint

$(READY): pyproject.toml kvaudit/core/_kernel.c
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

# A copy of the package gets the sanitizers, so that the build in use stays as it is.
test-kernel: $(READY)
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r kvaudit $(SANITIZED)
	rm -f $(SANITIZED)/kvaudit/core/*.so
	gcc -shared -fPIC -g -O2 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		kvaudit/core/_kernel.c -lcrypto -o $(SANITIZED)/kvaudit/core/_kernel.so
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		KVAUDIT_KERNEL_IN=$(SANITIZED)/kvaudit/core \
		$(BIN)/pytest -q -s -o pythonpath='$(SANITIZED) .' tests/core/test_kernel.py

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
