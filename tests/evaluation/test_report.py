import html
import re

import pytest

from tests.browser import browser_page
from tests.evaluation.scores import predicted
from tests.recordings import spoken_rows, write_rows

HOSTILE = "<script>document.title = 'ran'</script> <img src=x> {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def report(overfitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = spoken_rows(folder, 4)
    rows[2]["text"] = HOSTILE
    rows[2]["prompt"] = "up <|audio|> " + "x" * 150
    rows.append({"audio": "<b>absent.wav", "text": "go"})
    rows[2]["hot_words"] = ["left"]
    manifest = write_rows(folder / "<i>rows.jsonl", rows)
    predicted(overfitted[0], manifest, folder, "--group_by", "text", "--max_skipped_share", 0.2)
    return folder / "report.html", rows


def test_text_is_escaped_and_only_wrong_rows_are_listed(report):
    page = report[0].read_text()
    assert not any(tag in page for tag in ("<script", "<img", "<i>", "<b>absent"))
    assert "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page
    assert (page.count("<audio"), page.count("<polyline")) == (1, 1)


def test_the_report_plays_its_audio_offline_in_a_browser(report):
    with browser_page() as (page, elsewhere):
        page.goto(report[0].as_uri())
        page.wait_for_timeout(200)
        seconds = page.locator("audio").evaluate("async audio => { await audio.play(); return audio.duration }")
        assert seconds == pytest.approx(report[1][2]["duration"], abs=0.15)
        assert page.locator("div.text").nth(1).text_content() == HOSTILE
        assert "title ran" in page.locator("td del").first.text_content()
        assert page.title() != "ran" and not elsewhere


def test_a_row_shows_the_prompt_that_the_model_had_with_its_clip_marked(report):
    (shown,) = re.findall(r'<div class="text prompt">(.*?)</div>', report[0].read_text(), re.DOTALL)
    asked = f"up <mark>[clip 1]</mark>\nTerms: left {'x' * 150}"
    assert html.unescape(shown) == f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n"


def test_the_report_fits_a_phone_and_its_plot_can_be_read(report):
    boxes = "all => all.map(one => one.getBoundingClientRect().toJSON())"
    with browser_page() as (page, _):
        page.set_viewport_size({"width": 390, "height": 844})
        page.goto(report[0].as_uri())
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert all(0 <= box["left"] <= box["right"] <= 390 for box in page.locator("body *").evaluate_all(boxes))
        labels = page.locator(".chart text").evaluate_all(boxes)
        assert len(labels) >= 10 and min(box["height"] for box in labels) >= 12
        assert page.locator("polyline").bounding_box()["width"] > 250
        assert page.locator(".prompt").bounding_box()["width"] > 330
