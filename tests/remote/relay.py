"""A loopback proxy that keeps what passes through it, and can answer in the server's place."""

import ssl
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import zstandard
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from backtrail.trace.times import now


class Relay(ThreadingHTTPServer):
    """`answer(path, body)` may give a status and a body to reply with, or None to pass the request on."""

    def __init__(self, server=None, answer=lambda path, body: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.onward, self.answer = server and server.client(), answer
        self.requests = []  # (path, headers, unpacked body)

    @property
    def traffic(self):
        return b"\n".join(f"{path}{headers}".encode() + body for path, headers, body in self.requests)

    def secure(self, certificate_file):
        """Speaks TLS from now on, with a new self-signed certificate that is written to this file."""
        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=relay")
        start, end = now() - timedelta(days=1), now() + timedelta(days=1)
        address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        draft = x509.CertificateBuilder(
            name, name, key.public_key(), 1, start.replace(tzinfo=None), end.replace(tzinfo=None)
        )
        certificate = draft.add_extension(address, critical=False).sign(key, SHA256())
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        certificate_file.write_bytes(certificate.public_bytes(Encoding.PEM) + private)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate_file)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http", "https")
        return self

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = plain = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "zstd":
            plain = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read()
        self.server.requests.append((self.path, self.headers, plain))
        if not (answer := self.server.answer(self.path, plain)):
            reply = self.server.onward.post(self.path, content=body, headers=dict(self.headers))
            answer = reply.status_code, reply.content
        self.send_response(answer[0])
        self.send_header("Content-Length", str(len(answer[1])))
        self.end_headers()
        self.wfile.write(answer[1])

    def log_message(self, *_):
        pass
