"""A page in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

MARKUP = '</pre></svg><img src=x onerror="document.title=1"><script>document.title=1</script>&amp;'

NEEDS_CHROMIUM = [
    pytest.mark.network,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]


@contextmanager
def chromium_page(bypass_csp=True, **settings):
    """By default with no content security policy, since the escaping must hold by itself."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(bypass_csp=bypass_csp, **settings)
        browser.close()
