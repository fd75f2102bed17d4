"""`make picture`: draws the start of an HTML report for the README."""

import os
import shutil

from playwright.sync_api import sync_playwright

import kvaudit
from tests.captures import FIXTURES
from tests.report.pages import page_of
from tests.report.test_html_browser import QUIET

PICTURE = FIXTURES.parent / "docs/report.png"
LEFT_OUT = "nav, section:not(#status, #namespaces), #namespaces figure ~ figure, footer"


def main():
    os.chdir(FIXTURES / "captures/vllm-0.30-store")  # the report shows paths as they were given
    result = kvaudit.scan("store", requests="requests.jsonl", pictures=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        tab = browser.new_page(offline=True, viewport={"width": 900, "height": 100})
        tab.set_content(page_of(result))
        tab.locator(LEFT_OUT).evaluate_all("parts => parts.forEach(part => part.remove())")
        tab.screenshot(path=PICTURE, full_page=True)


if __name__ == "__main__":
    main()
