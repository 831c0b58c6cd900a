import shutil
from urllib.parse import urlsplit

import pytest

import backtrail
from backtrail.sdk import runtime
from tests.conftest import missing
from tests.server.pages.shop import record_history

# Chromium would otherwise call its maker's hosts at every start.
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def shop(shared_server):
    """A server with a history. `runs` names the ids of some of its runs."""
    runtime.reset()
    backtrail.configure(dir=shared_server.folder)
    shared_server.runs = record_history(shared_server)
    runtime.reset()
    return shared_server


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright runs, this thread can start no event loop."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def new_page(browser):
    """In a profile of its own. A console error, a dialog or a request to another host fails the test."""
    faults, contexts = [], []

    def note_console(message):
        # A test may ask for an error page; whatever such a page loads must still be there.
        of_the_page = (
            message.text.startswith("Failed to load") and message.location["url"] == message.page.url
        )
        if message.type in ("error", "warning") and not of_the_page:
            faults.append(f"{message.text} at {message.location['url']}")

    def open_page(**options):
        contexts.append(context := browser.new_context(**options))
        context.on("console", note_console)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        context.on(
            "request", lambda sent: urlsplit(sent.url).hostname == "127.0.0.1" or faults.append(sent.url)
        )
        return context.new_page()

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
