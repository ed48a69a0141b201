PYTHON ?= python3
WORKERS ?= 2
CURRENT_PYTHON ?= 3.13
INSTALLER ?= uv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
RUN := .venv/$(SCRIPTS)/python
OFFICIAL := .venv-official/$(SCRIPTS)/python
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
TORCH := $(shell grep '^torch==' constraints.txt)
# The test files that use a mark. The others may import packages that a small environment lacks.
files_marked = $(sort $(shell grep -rl --include='test_*.py' mark.$(1) tests))
# Modules are compiled at first use. Without the cache, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-browser test-gpu test-newest test-new-user test-official test-windows lint

demo: .venv/core
	HF_HUB_OFFLINE=1 $(RUN) acestep_lora.py demo

test: .venv/dev
	$(RUN) -m pytest -q -n $(WORKERS) --dist worksteal

test-gpu: .venv/dev
	$(RUN) -m pytest -m gpu

# The two pages' scripts, in the Chromium that is on the PATH.
test-browser: .venv/dev
	$(RUN) $(INSTALL) playwright
	$(RUN) -m pytest -q tests/tools/test_browser.py

# The suite without pins, on a current Python. The environment is made anew each time, so that it has today's versions.
test-newest:
	rm -rf .venv-newest
	micromamba create --yes --quiet --prefix ./.venv-newest --override-channels --channel conda-forge python=$(CURRENT_PYTHON) uv
	.venv-newest/bin/uv pip install --quiet --python .venv-newest/bin/python -e ".[dev]"
	.venv-newest/bin/python -m pytest -q -n $(WORKERS) --dist worksteal

# The README's two lines, in a new environment and on recorded songs. tests/new_user says what that needs.
test-new-user: .venv/whisper-tiny
	ACESTEP_WHISPER_DIR=.venv/whisper-tiny tests/new_user $(INSTALLER) $(CURRENT_PYTHON)

# The adapter tests with the libraries of an official install. diffusers conflicts with them and stays out.
test-official: .venv-official/ready
	$(OFFICIAL) -m pytest -q -m official_versions $(call files_marked,official_versions)

# The tests that touch the operating system, with Windows' Python under Wine. tests/windows/build says what that needs.
test-windows: .venv-windows/ready
	tests/windows/python -m pytest -q -p no:cacheprovider -m operating_system $(call files_marked,operating_system)

# mypy needs the package under its own name, whatever the checkout is called.
lint: .venv/dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	mkdir -p .venv/linked && ln -sfn ../.. .venv/linked/acestep_lora
	cd .venv/linked && ../../$(RUN) -m mypy --config-file ../../setup.cfg --exclude '/(tests|build)/' -p acestep_lora

.venv/core: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(RUN) $(INSTALL) $(TORCH)
	$(RUN) $(INSTALL) -c constraints.txt -e .
	touch $@

.venv/dev: .venv/core
	$(RUN) $(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

# For the test of drafted lyrics, which also needs espeak-ng.
.venv/whisper-tiny: .venv/core
	$(RUN) -c "from huggingface_hub import snapshot_download as get; \
		get('openai/whisper-tiny', local_dir='$@', allow_patterns=['*.json', '*.txt', '*.safetensors'])"

.venv-official/ready: constraints.txt
	$(PYTHON) -m venv .venv-official
	$(OFFICIAL) $(INSTALL) $(TORCH)
	$(OFFICIAL) $(INSTALL) peft==0.18.1 lycoris-lora==3.4.0 transformers==4.57.6 $(shell grep '^pytest==' constraints.txt)
	touch $@

.venv-windows/ready: setup.cfg constraints.txt tests/windows/build
	tests/windows/build .venv-windows
	touch $@
