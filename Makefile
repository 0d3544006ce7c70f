# Every target sets up what it needs. All that the machine must have is Python 3.11+ and make.

PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin
ENVIRONMENT := .venv/installed
GENERATOR := .venv-protos/installed
PEERS ?= .venv-peers/installed
CUDA := .venv/cuda-installed
GPU_PEERS ?= .venv-gpu-peers/installed
GENERATE := PATH="$(CURDIR)/.venv-protos/bin:$$PATH" scripts/generate-stubs

.PHONY: demo serve test soak test-image test-gpu bench bench-gpu lint protos check-protos clean

demo: $(ENVIRONMENT)
	$(BIN)/python examples/digits.py

# make serve ARGS="--host-devices 2"
serve: $(ENVIRONMENT)
	exec $(BIN)/deviced-server $(ARGS)

test: $(ENVIRONMENT)
	$(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile $(ARGS)

# The long form of two tests: five minutes of faults, and 100,000 malformed requests.
soak: $(ENVIRONMENT)
	$(BIN)/pytest -s tests/test_soak.py tests/test_fuzzing.py --thorough $(ARGS)

# Needs root and buildah, and debootstrap unless BASE_IMAGE names a base.
test-image: $(ENVIRONMENT)
	$(BIN)/pytest -m image $(ARGS)

# Needs an NVIDIA card and its driver.
test-gpu: $(CUDA)
	$(BIN)/pytest tests/conformance tests/test_cuda_compiling.py -k "gpu or cuda" \
		--expect-devices=gpu:0 --thorough --no-skips $(ARGS)

bench-gpu: $(CUDA) $(GPU_PEERS)
	$(BIN)/python benchmarks/card.py .venv-gpu-peers/bin/python

# With PEERS= it installs no peer, and skips those that are absent.
bench: $(ENVIRONMENT) $(PEERS)
	$(if $(PEERS),$(BIN)/pip install --quiet --editable '.[ray]')
	$(BIN)/python benchmarks/peers.py .venv-peers/bin/python $(CHART)
	$(BIN)/python benchmarks/fusion.py .venv-peers/bin/python
	for each in planning opencl models overhead guarded load workloads transfers features on_ray \
			growth footprint; do \
		$(BIN)/python benchmarks/$$each.py || exit; \
	done

lint: $(ENVIRONMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(GENERATOR)
	$(GENERATE)

# Needs buf.
check-protos: $(GENERATOR)
	buf lint protos
	buf format --diff --exit-code protos
	fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(GENERATE) "$$fresh" && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/client/deviced/v1" client/deviced/v1 && \
	diff --to-file=server/deviced_server/executor "$$fresh"/server/deviced_server/executor/*

clean:
	rm -rf .venv .venv-* .tools .hypothesis .*_cache dist

$(ENVIRONMENT): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(CUDA): $(ENVIRONMENT)
	$(BIN)/pip uninstall --quiet --yes onnxruntime
	$(BIN)/pip install --quiet --editable '.[cuda,onnx-gpu]'
	touch $@

# One by one, so that a peer with no build for this machine costs only itself.
.venv%peers/installed: benchmarks/requirements%peers.txt
	$(PYTHON) -m venv $(@D)
	-xargs -n 1 $(@D)/bin/pip install --quiet < $<
	touch $@

$(GENERATOR): scripts/generator-requirements.txt
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/pip install --quiet -r $<
	touch $@
