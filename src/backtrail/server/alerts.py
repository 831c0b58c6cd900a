"""Posts each finding, and each new or regressed problem, once to the webhook under `[alerts]`."""

import hashlib
import html
from datetime import datetime, timedelta

import msgspec

from backtrail.api.analysis import findings
from backtrail.api.problems import describe, with_states
from backtrail.errors import BacktrailError
from backtrail.render.formatting import counted
from backtrail.store.query import RunScope
from backtrail.trace.times import now
from backtrail.workspace import Workspace

NAMESPACE = "alerts"  # for each finding that was posted, when it was last seen
REPOST_AFTER = timedelta(days=1)  # of absence, so that one that hovers at its threshold is posted once
_PROBLEMS = "posted_problems"  # for each, the resolution after which it was posted
_PROBLEMS_AT_ONCE = 10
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
            page = f"/runs/{finding.runs[0]}" if finding.runs else "/signals"
            _post(webhook, finding.text, workspace.public_url + page, finding=finding)
            store.kv_put(NAMESPACE, key, time.isoformat().encode())


def post_new_problems(workspace: Workspace) -> None:
    """Post the problems that are new, or that have come back since they were resolved."""
    if not (webhook := workspace.settings.alerts.webhook):
        return
    store, scope = workspace.store, RunScope()
    posted = store.kv_items(_PROBLEMS)
    due = [
        totals
        for totals, state, marked_at in with_states(store, scope)
        if (state == "open" and totals.id not in posted)
        or (state == "regressed" and posted.get(totals.id) != str(marked_at).encode())
    ]
    due.sort(key=lambda totals: totals.last_at, reverse=True)
    for problem in describe(store, scope, due[:_PROBLEMS_AT_ONCE]):
        label = "New problem" if problem.state == "open" else "Regressed"
        text = f"{label} in {problem.agent}: {problem.title} ({counted(problem.runs, 'run')})."
        _post(webhook, text, f"{workspace.public_url}/problems/{problem.id}", problem=problem)
        store.kv_put(_PROBLEMS, problem.id, str(problem.marked_at).encode())


def _post(webhook: str, text: str, page: str, **about: object) -> None:
    import urllib3  # most servers have no webhook

    # Chat services show `text`, and read `<...>` in it as a link or a mention.
    message = {"text": f"{html.escape(text, quote=False)} {page}", "url": page, **about}
    headers = {"Content-Type": "application/json"}
    try:
        # Findings and problems are posted from two threads, and urllib3's shared pool holds one connection.
        with urllib3.PoolManager(retries=False, timeout=10) as pool:
            reply = pool.request("POST", webhook, body=msgspec.json.encode(message), headers=headers)
    except urllib3.exceptions.HTTPError as error:
        raise _undelivered(type(error).__name__) from None  # its text holds the URL, which is a secret
    if reply.status >= 300:
        raise _undelivered(f"status {reply.status}")


def _undelivered(why: str) -> BacktrailError:
    return BacktrailError(f"An alert could not be posted ({why}). Check `webhook` under [alerts].")
