"""A headless Chromium, for the tests of the page. `make test-page` runs them."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000  # only there to end a hang

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a server's page in a fresh profile. Afterwards no script may have failed, the policy
    must have had nothing to block, and nothing may have been asked of another origin."""
    contexts, faults = [], []

    def open_page(server, view="", **options):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda failure: faults.append(failure.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        context.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page = context.new_page()
        page.goto(f"{server.url}/{view}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
