# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3

.PHONY: demo test test-minimal test-old-openai lint bench generate clean

demo: .venv-demo/ready
	.venv-demo/bin/llmtrace demo

test: .venv-dev/ready
	.venv-dev/bin/pytest -n 2 $(ARGS)

# Without the optional packages.
test-minimal: .venv-test/ready
	.venv-test/bin/pytest -n 2 $(ARGS)

# With the last OpenAI SDK that is built on httpx.
test-old-openai: .venv-old-openai/ready
	.venv-old-openai/bin/pytest -n 2 $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python -m tests.benchmarks.overhead $(ARGS)

generate: .venv-dev/ready
	.venv-dev/bin/python -m mixin

clean:
	rm -rf .venv-* build

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$*]"
	touch $@

.venv-old-openai/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[demo,test]" "openai<3"
	touch $@

.venv-bench/ready: pyproject.toml tests/benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[dev]" --requirement tests/benchmarks/peers.txt
	touch $@
