PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo runner test arm arm-wheels lint

install: $(READY)

$(READY): requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m export.llama -qmode 16a4w-hqq --max_seq_len 512 -o out/demo
	$(BIN)/python -m runtime.generate out/demo --chat --prompt "What is the capital of France?" --max_new_tokens 24

runner: $(READY)
	$(BIN)/cmake -B build/host -DPython_EXECUTABLE=$(abspath $(BIN)/python)
	$(BIN)/cmake --build build/host

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

arm-wheels: build/arm-wheels

build/arm-wheels: $(READY)
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --no-compile --constraint requirements.lock --target $@ \
		--platform manylinux_2_28_aarch64 executorch pytorch-tokenizers

arm: build/arm-wheels
	HALFBYTE_ALL_ARM=1 $(BIN)/python -m pytest -q tests/runtime/library/test_arm.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
