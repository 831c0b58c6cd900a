import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

import backtrail
from backtrail.sdk import runtime
from tests.conftest import missing
from tests.server.pages.shop import record_history
from tests.serving import serving

# Chromium would otherwise call its maker's hosts at every start.
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


def pytest_configure(config):
    config.addinivalue_line("markers", "every_store: run this page test on ClickHouse too")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_store") and "store_kind" in metafunc.fixturenames:
        metafunc.parametrize("store_kind", ["sqlite", "clickhouse"], scope="module")


@pytest.fixture(scope="module")
def store_kind():
    return "sqlite"


@contextmanager
def store_variables(kind):
    """Give the environment that names an empty store. Two processes share chdb only through its front."""
    if kind == "sqlite":
        yield {}
        return
    from tests.store.clickhouse.front import Front
    from tests.store.clickhouse_backend import fresh_url

    with fresh_url() as url, Front() as front:
        yield {"BACKTRAIL_STORE": f"{front.url()}/{url.rpartition('=')[2]}?fsync=0"}


@pytest.fixture
def server(data_dir, store_kind, monkeypatch):
    """Serves the test's own store. Ask for it before `workspace`, which must open the same one."""
    with store_variables(store_kind) as variables, serving(data_dir, **variables) as running:
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        yield running


@pytest.fixture(scope="module")
def shop(tmp_path_factory, store_kind):
    """A server with a history. `runs` names the ids of some of its runs."""
    folder = tmp_path_factory.mktemp("shop")
    with store_variables(store_kind) as variables, serving(folder, **variables) as running:
        runtime.reset()
        backtrail.configure(dir=folder, store=variables.get("BACKTRAIL_STORE"))
        running.runs = record_history(running)
        runtime.reset()
        yield running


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


@pytest.fixture
def page(server, new_page):
    """Signed in, and still blank."""
    opened = new_page()
    opened.request.get(server.sign_in)
    return opened
