"""ClickHouse's HTTP interface, as far as the client uses it, on loopback in front of chdb."""

import base64
import email
import re
import tempfile
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

import chdb
from clickhouse_connect.driver._backend.chdb_backend import CHDB_TRANSPORT_SETTINGS

from tests.store.clickhouse_backend import engine

USER, PASSWORD = "backtrail", "s3cr@t/pa:ss#1"
INSERT = re.compile(rb"(INSERT INTO .+?) FORMAT MsgPack\n?(.*)", re.DOTALL)


class Front(ThreadingHTTPServer):
    """`fault(statement)` may hold a request, or return what becomes of it:

    "refuse" fails it. "swallow" and "empty" answer as a proxy would, with a page or with nothing. "drop"
    acknowledges it as ClickHouse would and does nothing. "hang up" applies it and gives no answer. "stale"
    has the database that `replica` names answer it.
    """

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.folder = engine()[0]
        self.fault = lambda statement: None
        self.received = []
        self.replica = self.version = None
        self._scheme = "clickhouses" if tls else "clickhouse"

    def url(self, password=PASSWORD):
        return f"{self._scheme}://{USER}:{quote(password, safe='')}@127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        fields = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(self.path.encode() + body)
        if (kind := self.headers.get("Content-Type", "")).startswith("multipart/"):
            form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).get_payload()
            fields |= {p.get_param("name", header="content-disposition"): _text(p) for p in form}
            body = b""
        statement = fields.pop("query", "").encode() + body
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if given != f"{USER}:{PASSWORD}":
            # Worse than any real server, it repeats what it was given.
            return self._fail(403, f"Code: 516. DB::Exception: {given}: Authentication failed.")
        fate = self.server.fault(statement)
        if fate == "swallow":
            return self._answer(200, b"<html>Please sign in</html>", from_clickhouse=False)
        if fate in ("empty", "drop"):
            return self._answer(200, b"", from_clickhouse=fate == "drop")
        if fate == "stale":
            fields["database"] = self.server.replica
        if self.server.version:
            statement = statement.replace(b"SELECT version()", f"SELECT '{self.server.version}'".encode())
        if fate == "refuse":
            return self._fail(500, "Code: 243. DB::Exception: Cannot reserve 1 MiB, not enough space.")
        try:
            answer = self._run(statement, fields)
        except RuntimeError as error:
            return self._fail(500, str(error))
        self.close_connection = fate == "hang up"
        return None if self.close_connection else self._answer(200, answer)

    def _run(self, statement, fields):
        values = {name[6:]: fields.pop(name) for name in list(fields) if name.startswith("param_")}
        settings = [
            f"{name} = '{text}'" for name, text in fields.items() if name not in CHDB_TRANSPORT_SETTINGS
        ]
        with closing(chdb.connect(self.server.folder)) as connection, tempfile.NamedTemporaryFile() as file:
            if settings:
                connection.query(f"SET {', '.join(settings)}")
            if "database" in fields:
                connection.query(f"USE {fields['database']}")
            if insert := INSERT.match(statement):
                file.write(insert[2])
                file.flush()
                statement = insert[1] + f" FROM INFILE '{file.name}' FORMAT MsgPack".encode()
            return connection.query(statement.decode(), "TabSeparated", params=values).bytes()

    def _fail(self, status, message):
        self._answer(status, message.encode(), re.search(r"Code: (\d+)", message)[1])

    def _answer(self, status, body, code=None, from_clickhouse=True):
        with suppress(OSError):  # the client may have stopped waiting
            self.send_response(status)
            if from_clickhouse:
                self.send_header("X-ClickHouse-Query-Id", "1")
            if code:
                self.send_header("X-ClickHouse-Exception-Code", code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _text(part):
    return part.get_payload(decode=True).decode()
