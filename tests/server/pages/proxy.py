"""nginx on loopback with a self-signed certificate, set up as docs/deploy.md says."""

import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.conftest import ROOT, missing

CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    access_log off;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
        {locations}
    }}
}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def tls_proxy(folder, port, upstream, paths=("/",)):
    """Pass `paths` on to `upstream`, and nothing else."""
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        missing("nginx")
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(["openssl", *certificate.split()], cwd=folder, check=True, capture_output=True)
    documented = re.search(r"location / (\{.*?\n\})", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)[1]
    block = documented.replace("http://127.0.0.1:4318", upstream)
    locations = "\n".join(f"location {path} {block}" for path in paths)
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, locations=locations))
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]) as process:
        try:
            while not (folder / "nginx.pid").exists():
                assert process.poll() is None, (folder / "nginx.log").read_text()
                time.sleep(0.01)
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()
