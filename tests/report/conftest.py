import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags, timeout=240_000)
