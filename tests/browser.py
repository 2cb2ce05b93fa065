"""Headless Chromium, which may reach nothing but files and loopback."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_FAKE_MICROPHONE = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]


@contextlib.contextmanager
def browser_page(microphone=None):
    """A page, and a list that collects its requests to other hosts, all of which are blocked.

    `microphone` is a WAV file, which each recording hears from its start.
    """
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    elsewhere = []

    def filter_request(route):
        if route.request.url.startswith(("file:", "http://127.0.0.1:", "blob:", "data:")):
            route.continue_()
        else:
            elsewhere.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        fake = [*_FAKE_MICROPHONE, f"--use-file-for-fake-audio-capture={microphone}%noloop"] if microphone else []
        browser = playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, *fake])
        page = browser.new_page(viewport={"width": 1000, "height": 760})
        page.route("**/*", filter_request)
        yield page, elsewhere
        browser.close()
