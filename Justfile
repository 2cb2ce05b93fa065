set positional-arguments

# Make .venv, with the development tools
setup:
    scripts/setup dev

# Lint, type-check and test
test *args:
    scripts/test "$@"

# Test backend xla, in an environment of its own
test-xla *args:
    scripts/test-xla "$@"

# Run the GPU tests and the GPU benchmark, into a folder
test-gpu *args:
    scripts/test-gpu "$@"

# Rehearse a recipe at full size on the pretend GPU: SHAPE GPUS FLAGS...
rehearse *args: setup
    scripts/pretend-gpu .venv/bin/python -m tests.pretend_cuda.rehearsal "$@"

# Run GGUF exports in llama.cpp
test-gguf *args:
    scripts/test-gguf "$@"

# Ask exports for their replies on other versions of transformers
test-transformers *args:
    scripts/test-transformers "$@"

# Ask `serve` with the openai, LiteLLM, Pipecat and LiveKit clients
test-clients *args:
    scripts/test-clients "$@"

# Install from a wheel and from a git URL, and train the demo with each
test-install *args:
    scripts/test-install "$@"

lint: setup
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    .venv/bin/mypy

format: setup
    .venv/bin/ruff check --fix-only .
    .venv/bin/ruff format .
    .venv/bin/python scripts/make_key_reference.py

train *args: setup
    .venv/bin/ultravox train "$@"

evaluate *args: setup
    .venv/bin/ultravox evaluate "$@"

export *args: setup
    .venv/bin/ultravox export "$@"
