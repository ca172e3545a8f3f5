"""Fixtures for a real Chromium that can resolve only loopback hosts. `tests/conftest.py` registers them."""

from urllib.parse import urlsplit

import pytest

from tests.support.processes import find_program

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.fixture(scope="module")
def browser():
    """A Chromium process. Its scope is the module, because Playwright runs an event loop in this thread while open."""
    from playwright.sync_api import sync_playwright

    executable_path = find_program("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A new tab. The test fails if a script throws an exception or sends a request to a non-loopback host."""
    script_errors = []
    request_urls = []
    with browser.new_context(viewport={"width": 1100, "height": 900}) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: script_errors.append(error))
        context.on("request", lambda request: request_urls.append(request.url))
        yield tab
    assert script_errors == []
    assert {urlsplit(url).hostname for url in request_urls} <= {None, "127.0.0.1", "localhost"}
