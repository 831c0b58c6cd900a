PYTHON ?= python3
CORE_TESTS = tests/sdk/test_recording.py tests/privacy/test_shapes.py tests/processing/test_vault.py \
	tests/cli/test_runs.py \
	tests/server/test_api.py tests/server/test_otlp_http.py tests/mcp/test_protocol.py tests/replay/test_demo.py

.PHONY: demo test test-lowest check benchmark drills

demo: .venv/server.installed
	.venv/bin/backtrail demo

# Many tests wait for a server or a browser, so four at once keep even two cores busy.
test: .venv/dev.installed .venv/mcp1
	.venv/bin/pytest -n 4

# The core tests, with the oldest version of each dependency that pyproject.toml allows.
test-lowest: .venv/dev.installed
	.venv/bin/python -m uv venv --quiet --clear --python .venv/bin/python .venv/lowest
	.venv/bin/python -m uv pip install --quiet --python .venv/lowest --resolution lowest-direct --compile-bytecode \
		--editable . --requirements pyproject.toml --extra server --extra otel --extra mcp
	.venv/bin/python -m uv pip freeze --quiet --python .venv/lowest --exclude-editable > .venv/lowest/versions.txt
	.venv/bin/python -m uv pip install --quiet --python .venv/lowest --constraints .venv/lowest/versions.txt \
		pytest pytest-xdist hypothesis httpx faker opentelemetry-exporter-otlp-proto-http
	.venv/lowest/bin/pytest -n auto -k "not clickhouse" $(CORE_TESTS)

check: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

benchmark: .venv/dev.installed
	.venv/bin/python -m benchmarks.peers
	.venv/bin/python -m benchmarks.servers
	.venv/bin/python -m benchmarks.airline
	.venv/bin/python -m benchmarks.delays

drills: .venv/dev.installed
	.venv/bin/python -m drills

# Version 1 of the mcp package cannot be installed beside version 2, so one test puts it on its path.
.venv/mcp1: | .venv/dev.installed
	.venv/bin/python -m pip install --quiet --no-deps --target $@ mcp==1.30.0 httpx-sse==0.4.3 langchain-mcp-adapters==0.3.2

.venv/server.installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[server]"
	.venv/bin/python -m compileall -q src/backtrail
	touch $@

# The tests need some hundred packages, which uv installs several times faster than pip.
.venv/dev.installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt uv
	.venv/bin/python -m uv pip install --quiet --python .venv --constraints constraints.txt --compile-bytecode \
		--editable ".[dev]"
	.venv/bin/python -m compileall -q src/backtrail
	touch $@
