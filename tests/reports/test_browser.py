"""The report in a real browser."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from traces import HEALTHY, SPILLING, held_out_event, run_folder, trace

import snugtune

MARKUP = "</pre></svg><script>alert(1)</script><img src=x onerror=alert(2)>{{ 7 * 7 }}"
ESCAPES, ESCAPES_SHOWN = "\x1b[31m\x07\u202e", r"\x1b[31m\x07\u202e"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("runs"), MARKUP + ESCAPES
    finding = snugtune.Finding(code=text, severity="warning", message=text, fix=text)
    events = [
        *trace((100, HEALTHY), (60, SPILLING)),
        *(held_out_event(step, 1 + 9 / step) for step in (40, 80, 160)),
        snugtune.Event(kind="finding", time=0, finding=finding),
    ]
    sample = dict.fromkeys(("prompt", "expected", "base", "tuned"), text)
    first = run_folder(folder / "a & 'b'", events, samples=[sample], verdict_text=text, tuned={text: 1.0})
    job = (first / "job.yaml").read_text().replace("prompt: null", f"prompt: {json.dumps(text)}")
    (first / "job.yaml").write_text(job)
    return first, run_folder(folder / "plain", trace((90, HEALTHY), seed=1), finished=False)


def luminance(colour):
    channels = (int(each) / 255 for each in re.findall(r"\d+", colour)[:3])
    linear = (each / 12.92 if each < 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels)
    return sum(weight * each for weight, each in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(
    ("count", "scheme", "width"), [(1, "light", 1200), (1, "dark", 380), (2, "dark", 1200)]
)
def test_it_opens_offline_reads_well_and_keeps_text_as_text(browser, runs, tmp_path, count, scheme, width):
    path = Path(snugtune.report(*runs[:count], out=tmp_path).out)
    page = browser.new_page(color_scheme=scheme, offline=True, viewport={"width": width, "height": 800})
    complaints, requests = [], []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda complaint: complaints.append(complaint))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")

    assert complaints == [] and len(requests) == 1
    assert page.locator("script, img").count() == 0
    for part in ("#verdict h2", "#verdict pre", "#findings", "#plan", *["#differences"] * (count > 1)):
        assert MARKUP + ESCAPES_SHOWN in page.locator(part).first.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    def style(selector, name):
        return page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{name}")

    card = luminance(style(".card", "backgroundColor"))
    assert (card < 0.5) == (scheme == "dark")
    for selector, name in ((".finding", "color"), ("svg text", "fill"), (".series.solid path", "stroke")):
        darker, lighter = sorted((card, luminance(style(selector, name))))
        assert (lighter + 0.05) / (darker + 0.05) > 4.5
    assert page.locator("figure").count() == 7
    for figure in page.locator("figure").all():
        assert figure.locator(".series.solid path").first.bounding_box()["width"] > 200
    page.close()


def test_on_a_terminal_too_text_stays_text(command, runs, tmp_path):
    output = command("report", *runs, "--out", tmp_path)[1]
    assert "\x1b" not in output and "prompt" in output
