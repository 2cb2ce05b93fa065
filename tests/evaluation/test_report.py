import pytest

from tests.browser import browser_page
from tests.evaluation.test_evaluate import predicted
from tests.recordings import spoken_rows, write_rows

HOSTILE = "<script>document.title = 'ran'</script> <img src=x> {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def report(overfitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = spoken_rows(folder, 4)
    rows[2]["text"] = HOSTILE
    rows.append({"audio": "<b>absent.wav", "text": "go"})
    predicted(overfitted[0], write_rows(folder / "<i>rows.jsonl", rows), folder)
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
