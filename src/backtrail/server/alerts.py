"""Posts each finding once to the webhook under `[alerts]`."""

import hashlib
import html
from datetime import datetime, timedelta

import msgspec

from backtrail.api.analysis import findings
from backtrail.errors import BacktrailError
from backtrail.metrics.results import Finding
from backtrail.trace.times import now
from backtrail.workspace import Workspace

NAMESPACE = "alerts"  # for each finding that was posted, when it was last seen
REPOST_AFTER = timedelta(days=1)  # of absence, so that one that hovers at its threshold is posted once
_REFRESH_AFTER = timedelta(hours=1)


def post_new_findings(workspace: Workspace) -> None:
    """Post the findings that are new. One that cannot be posted is tried again next time."""
    if not (webhook := workspace.settings.alerts.webhook):
        return
    store, time = workspace.store, now()
    seen = {key: datetime.fromisoformat(text.decode()) for key, text in store.kv_items(NAMESPACE).items()}
    current = {hashlib.sha256(each.key.encode()).hexdigest(): each for each in findings(workspace)}
    for key, last in seen.items():
        if key in current and time - last > _REFRESH_AFTER:
            store.kv_put(NAMESPACE, key, time.isoformat().encode())
        elif key not in current and time - last > REPOST_AFTER:
            store.kv_put(NAMESPACE, key, None)
    for key, finding in current.items():
        if key not in seen:
            _post(webhook, finding, workspace.public_url)
            store.kv_put(NAMESPACE, key, time.isoformat().encode())


def _post(webhook: str, finding: Finding, base: str) -> None:
    import urllib3  # most servers have no webhook

    page = f"{base}/runs/{finding.runs[0]}" if finding.runs else f"{base}/signals"
    # Chat services show `text`, and read `<...>` in it as a link or a mention.
    message = {"text": f"{html.escape(finding.text, quote=False)} {page}", "url": page, "finding": finding}
    headers = {"Content-Type": "application/json"}
    try:
        reply = urllib3.request(
            "POST", webhook, body=msgspec.json.encode(message), headers=headers, retries=False, timeout=10
        )
    except urllib3.exceptions.HTTPError as error:
        raise _undelivered(type(error).__name__) from None  # its text holds the URL, which is a secret
    if reply.status >= 300:
        raise _undelivered(f"status {reply.status}")


def _undelivered(why: str) -> BacktrailError:
    return BacktrailError(f"A finding could not be posted ({why}). Check `webhook` under [alerts].")
