"""The report, in Chromium."""

import json

import pytest

from tests.support.browser import MARKUP, NEEDS_CHROMIUM, chromium_page
from tests.support.commands import clanker

pytestmark = NEEDS_CHROMIUM


@pytest.fixture
def page():
    with chromium_page(offline=True) as page:
        yield page


@pytest.mark.parametrize("width", [380, 1280])
def test_the_report_draws_fetches_nothing_and_shows_text_as_text(
    page, trained, train, tmp_path, width
):
    sample = {"prompt": MARKUP, "text": MARKUP}
    event = {"event": "validation", "step": 200, "time": 1e10, "samples": [sample]}
    with (trained / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")
    clanker(*train, "--ckpt-dir", other := tmp_path / "<i>other").ok()
    clanker("report", trained, other, "--out", report := tmp_path / "report.html").ok()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(report.as_uri())

    assert (requests, complaints) == ([report.as_uri()], [])
    assert page.title().startswith("trained, ") and page.locator("script, img, i").count() == 0
    assert MARKUP * 2 in page.locator("pre").all_inner_texts()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    losses = page.get_by_role("img", name="Training loss, by stage")
    frame, lines = losses.bounding_box(), losses.locator("polyline").all()
    assert len({line.get_attribute("stroke") for line in lines}) == 2
    for box in (line.bounding_box() for line in lines):
        assert frame["x"] < box["x"] < box["x"] + box["width"] < frame["x"] + frame["width"]
        assert frame["y"] < box["y"] < box["y"] + box["height"] < frame["y"] + frame["height"]
