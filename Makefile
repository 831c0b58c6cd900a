PYTHON ?= python3

.PHONY: demo test check benchmark drills

demo: .venv/server.installed
	.venv/bin/backtrail demo

test: .venv/dev.installed
	.venv/bin/pytest -n auto

check: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

benchmark: .venv/dev.installed
	.venv/bin/python -m benchmarks.peers

drills: .venv/dev.installed
	.venv/bin/python -m drills

.venv/%.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	.venv/bin/python -m compileall -q src/backtrail
	touch $@
