PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TORCH := .venv/.torch
READY := .venv/.ready
VLLM_FIXTURE := fixtures/captures/vllm-0.30-store
SANITIZED := build/sanitized
NEWEST_VLLM := 0.36.0
show = printf '$$ kvaudit $(1)\n\n'; cd build/demo && ../../$(BIN)/kvaudit $(1)

.PHONY: benchmark demo demo-runtime engines gate lint picture
.PHONY: test test-browser test-engines test-gpu test-kernel test-models test-package test-slow test-upgrade

# kvaudit alone, then with torch, then with all that the tests need.
$(INSTALLED): pyproject.toml kvaudit/core/_kernel.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(TORCH): tests/install_torch.py | $(INSTALLED)
	$(BIN)/python -m tests.install_torch
	touch $@

$(READY): $(INSTALLED) $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dask,dev,model,redis,runtime,s3]'
	touch $@

demo: $(INSTALLED)
	@rm -rf build/demo && mkdir -p build && cp -r $(VLLM_FIXTURE) build/demo
	@printf '\n1. Audit a store that vLLM 0.30 wrote, in build/demo. It is poisoned, so this exits 1.\n'
	@$(call show,scan store --requests requests.jsonl); test $$? -eq 1
	@printf '\n2. Carry its sound pages to the keys of vLLM 0.31.\n'
	@$(call show,migrate store --requests requests.jsonl --to vllm@0.31 --trust-log --out migrated)
	@printf '\n3. Audit the result.\n'
	@$(call show,scan migrated --requests requests.jsonl)
	@printf '\nTo watch a small model give wrong answers from such a cache (this installs torch):\n'
	@printf '  make demo-runtime\n'

demo-runtime: $(INSTALLED) $(TORCH)
	$(BIN)/kvaudit demo

test: $(READY)
	$(BIN)/pytest -q -rsfE -n auto --dist worksteal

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

test-gpu: $(READY)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA device, and torch sees none.")'
	$(BIN)/pytest -q -rsfE -m 'not engines and not download' -k 'cuda or torch_pools'

test-browser: $(READY)
	$(BIN)/pytest -q -m browser

test-models: $(READY)
	$(BIN)/pytest -q -m 'download and not engines'

test-package: $(READY)
	$(BIN)/pytest -q -m package

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(TRACE)

picture: $(READY)
	$(BIN)/python -m tests.report.picture

gate: $(READY)
	$(BIN)/kvaudit check trtllm-v2-scope --lock fixtures/locks/version-1.lock

engines: $(READY)
	$(BIN)/python -m tests.engines.real.install
	$(BIN)/pip install --quiet --editable '.[mooncake]'

test-engines: engines
	$(BIN)/pytest -q -rs -m engines

test-upgrade: $(READY)
	$(BIN)/python -m tests.engines.real.install vllm-$(NEWEST_VLLM)
	$(BIN)/pytest -q -m engines -k $(NEWEST_VLLM) tests/engines/real/test_vllm_upgrade.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
