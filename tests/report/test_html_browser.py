"""The HTML report, as Chromium shows it."""

import shutil
from dataclasses import replace

import pytest

import kvaudit
from kvaudit.core.results import PROPERTIES
from tests.captures import FIXTURES, store_and_log
from tests.report.pages import HOSTILE, lookalikes, namesakes, page_of, scan_of
from tests.report.results import HIGH, awkward_results, checked, exposed, scanned

pytestmark = pytest.mark.browser

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
STORE, _, LOG = store_and_log("vllm-0.30-store")
CLEAN, _, CLEAN_LOG = store_and_log("vllm-0.35-store")
WAIVED = {"f" * 300: dict.fromkeys(PROPERTIES, "waived")}
RESULTS = {
    "store": lambda _: kvaudit.scan(STORE, requests=LOG, pictures=True),
    "snapshot": lambda _: kvaudit.verify(FIXTURES / "snapshots/untagged", pictures=True),
    "migrated": lambda folder: kvaudit.migrate(
        STORE, requests=LOG, to_scheme="vllm@0.31", trust_log=True, out=folder / "o", pictures=True
    ),
    "clean": lambda _: kvaudit.scan(CLEAN, requests=CLEAN_LOG, pictures=True),
    "inconclusive": lambda _: kvaudit.scan(STORE, pictures=True),
    "check": lambda _: kvaudit.check("vllm@0.30"),
    "waived": lambda _: replace(checked(HIGH), table=WAIVED),
    "crowd": lambda folder: scan_of(folder, namesakes(10_000)),
    "hostile": lambda folder: scan_of(folder, lookalikes([*HOSTILE, "W" * 500]), reveal=True),
    "timeline": lambda _: scanned(
        exposures=(
            exposed("observed", (0, 9)),
            exposed("inferred", (5, 5000), owner_tenants=("W" * 500,)),
        )
    ),
    "awkward": lambda _: awkward_results()[1],
}

TEXTS = """
const texts = [];
const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
for (const details of document.querySelectorAll("details")) details.open = true;
while (walker.nextNode()) if (walker.currentNode.data.trim()) texts.push(walker.currentNode);
"""
SPILLED = f"""() => {{ {TEXTS}
  return texts.filter(text => {{
    const range = document.createRange();
    range.selectNode(text);
    const inner = range.getBoundingClientRect();
    const boxes = "body, header, .card, figure, .run, .members li, pre, th, td";
    for (let box = text.parentElement; box; box = box.parentElement) {{
      const outer = box.getBoundingClientRect();
      if (box.matches(boxes) && (inner.left < outer.left - 1 || inner.right > outer.right + 1))
        return true;
    }}
  }}).map(text => text.data);
}}"""
STYLES = f"""() => {{ {TEXTS}
  const channels = colour => colour.match(/[0-9.]+/g).map(Number);
  const behind = element => {{
    const colour = element ? channels(getComputedStyle(element).backgroundColor) : [255, 255, 255];
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  }};
  return texts.map(({{data, parentElement}}) => {{
    const style = getComputedStyle(parentElement);
    return [data, channels(style.color), behind(parentElement), parseFloat(style.fontSize)];
  }});
}}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def tab(browser):
    with browser.new_context(offline=True) as context:
        yield context.new_page()


def written(name, folder):
    (folder / "report.html").write_text(page_of(RESULTS[name](folder)))
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module", params=RESULTS)
def report(request, tmp_path_factory):
    return written(request.param, tmp_path_factory.mktemp(request.param))


def test_it_asks_for_nothing_and_breaks_none_of_its_own_policy(tab, report):
    asked, said = [], []
    tab.on("request", lambda request: asked.append(request.url))
    tab.on("console", lambda message: said.append(message.text))
    tab.goto(report)
    assert (asked, said) == ([report], [])
    assert tab.evaluate("document.styleSheets.length") == 1


def test_nothing_spills_at_any_width(tab, report):
    tab.goto(report)
    for width in (320, 390, 600, 704, 740, 1280):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate(SPILLED) == [], width
        assert tab.evaluate("document.documentElement.scrollWidth") <= width


def luminance(colour):
    """As WCAG 2 defines it."""
    shares = (channel / 255 for channel in colour)
    linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares)
    return sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(
    ("media", "scheme", "is_dark"),
    [("screen", "light", False), ("screen", "dark", True), ("print", "dark", False)],
)
def test_all_text_is_legible(tab, report, media, scheme, is_dark):
    tab.emulate_media(media=media, color_scheme=scheme)
    tab.goto(report)
    styles = tab.evaluate(STYLES)
    assert (luminance(styles[0][2]) < 0.5) == is_dark
    for text, ink, paper, size in styles:
        darker, lighter = sorted(map(luminance, (ink, paper)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text
        assert size >= 11, text


def test_hostile_names_stay_text(tab, tmp_path):
    tab.goto(written("hostile", tmp_path))
    assert tab.title().startswith("Findings")
    assert tab.locator("script, img, main a").count() == 0
    shown = tab.locator(".members li").all_inner_texts()
    assert {f"adapter {name}" for name in HOSTILE} <= set(shown)


def test_the_policy_would_stop_a_script(tab, tmp_path):
    address = written("clean", tmp_path)
    page = tmp_path / "report.html"
    page.write_text(page.read_text().replace("<main>", f"<main>{HOSTILE[0]}"))
    tab.goto(address)
    assert tab.locator("script").count() == 1
    assert tab.title().startswith("Clean")


def test_a_command_is_copied_as_one_line(tab, tmp_path):
    tab.set_viewport_size({"width": 320, "height": 800})
    tab.goto(written("store", tmp_path))
    tab.click("#next pre")
    copied = tab.evaluate("getSelection().toString()").strip()
    assert copied == f"kvaudit migrate {STORE} --to vllm-0.31 --trust-log --out migrated"
