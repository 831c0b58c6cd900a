"""A real Postgres server for tests. It starts once, and each test gets an empty database."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import pytest

_databases = count()


def _find_programs():
    """Return the folder of Postgres's programs. Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).parent


@pytest.fixture(scope="session")
def _postgres_server():
    from tests.conftest import missing

    programs = _find_programs()
    if not programs:
        missing("Postgres (Debian's postgresql package)")
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:  # not tmp_path, which another user cannot enter
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, capture_output=True, timeout=120)

        run("initdb", "--username=postgres", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c fsync=off"
        run("pg_ctl", "--log", f"{folder}/log", "--options", options, "--wait", "start")
        yield f"postgresql://postgres@127.0.0.1:{port}"
        run("pg_ctl", "--mode=immediate", "--wait", "stop")


@pytest.fixture
def postgres(_postgres_server):
    """Return the URL of an empty database."""
    import psycopg

    name = f"test_{next(_databases)}"
    with psycopg.connect(f"{_postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{_postgres_server}/{name}"
