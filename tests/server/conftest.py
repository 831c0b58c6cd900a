from tests.serving import server, shared_server  # noqa: F401
