"""Changes the model or the server of a provider's request. Azure, Bedrock and Vertex name it in the URL."""

import re
from urllib.parse import quote

from backtrail.llm.providers import DIALECTS
from backtrail.trace.values import decode, encode

_AZURE = re.compile(r"/deployments/([^/]+)/chat/completions")
_BEDROCK = re.compile(r"/model/(.+)/invoke(?:-with-response-stream)?(?=\?|$)")
_VERTEX = re.compile(r"/projects/[^/]+/locations/[^/]+/publishers/[^/]+/models/(.+):\w+(?=\?|$)")


def with_model(url: str, body: bytes, model: str) -> tuple[str, bytes]:
    """Return the URL and body that ask `model`. Bedrock and Vertex refuse a model in the body."""
    only_in_url = _BEDROCK.search(url) or _VERTEX.search(url)
    if named := only_in_url or _AZURE.search(url):
        url = url[: named.start(1)] + quote(model, safe=":@") + url[named.end(1) :]
    return url, body if only_in_url else encode(decode(body) | {"model": model})


def at_base_url(url: str, api: str, base_url: str) -> str:
    """Return the URL at another server. The clients of Bedrock and Vertex speak only their own protocol."""
    base = base_url.rstrip("/")
    if cloud := _BEDROCK.search(url) or _VERTEX.search(url):
        return base + url[cloud.start() :]
    path = next(each.path for each in DIALECTS if each.name == api)
    return (base.removesuffix("/v1") if path.startswith("/v1") else base) + path


def is_bedrock_stream(url: str) -> bool:
    return bool((found := _BEDROCK.search(url)) and found[0].endswith("-stream"))
