"""The demo's page, in a real browser."""

import base64
import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser import browser_page
from tests.chat_templates import TOOLS
from tests.recordings import speech, write_encoded
from tests.serving.servers import serving, until, wav
from ultravox import demo
from ultravox.model.audio.waveforms import read_audio
from ultravox.serving import running

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    microphone = tmp_path_factory.mktemp("microphone") / "tones.wav"
    microphone.write_bytes(wav(np.tile(speech("stop"), 300)))
    with browser_page(microphone) as (page, elsewhere):
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert (elsewhere, errors) == ([], [])


@pytest.fixture
def page(browser, served):
    browser.set_viewport_size({"width": 1000, "height": 760})
    browser.goto(served.url)
    expect(browser.locator("#model")).not_to_be_empty()
    return browser


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def add_file(page, text, name="clip.wav"):
    file = wav(speech(text)) if isinstance(text, str) else text
    page.locator("#files").set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": file})


def send(page, text=""):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def replies(page):
    return page.locator(".assistant[aria-busy=false] .words")


@pytest.mark.parametrize(("said", "first_word"), [("down two", "down"), ("left right one", "left")])
def test_a_follow_up_is_answered_with_the_earlier_turn_in_mind_until_clear(page, said, first_word):
    add_file(page, said)
    send(page)
    expect(replies(page)).to_have_text([said])
    send(page, "go")
    expect(replies(page)).to_have_text([said, first_word])
    button(page, "Clear").click()
    add_file(page, "up")
    with page.expect_request("**/completions") as request:
        send(page)
    expect(replies(page)).to_have_text(["up"])
    assert len(request.value.post_data_json["messages"]) == 1


def test_two_turns_by_microphone_of_which_the_second_is_sent_while_still_recording(browser, learnt):
    with serving(learnt[0], with_page=True, max_new_tokens=5) as server:
        browser.goto(server.url)
        for turn in (1, 2):
            button(browser, "Record").click()
            expect(button(browser, "Finish recording")).to_be_enabled()
            browser.wait_for_timeout(1000)
            if turn == 1:
                button(browser, "Finish recording").click()
                expect(button(browser, "Remove")).to_be_visible()
            with browser.expect_request("**/completions") as request:
                send(browser)
            expect(replies(browser)).to_have_count(turn)
        expect(button(browser, "Record")).to_be_visible()
        first, reply, second = request.value.post_data_json["messages"]
        assert replies(browser).all_text_contents() == [server.words(first), server.words(first, reply, second)]
    for message in (first, second):
        heard = read_audio(base64.b64decode(message["content"][0]["audio_url"]["url"].partition(",")[2]))
        assert np.abs(np.fft.rfft(heard)).argmax() * 16000 / len(heard) == pytest.approx(1290, abs=20)  # "stop"


def test_while_a_reply_streams_send_is_plainly_disabled_and_stop_ends_it(page, served):
    with served.endless(0.05):
        send(page, "up")
        expect(page.locator(".assistant")).to_contain_text("go go")
        page.get_by_label("Message").fill("down")
        page.get_by_label("Message").press("Enter")
        expect(button(page, "Send")).to_be_disabled()
        expect(page.get_by_role("alert")).to_contain_text("Wait for it, or press Stop")
        button(page, "Stop").click()
        expect(page.locator(".assistant")).to_contain_text("Stopped.")
        until(lambda: served.load() == (0, 0))
    expect(button(page, "Send")).to_be_enabled()
    expect(page.get_by_label("Message")).to_have_value("down")


@pytest.mark.parametrize("suffix", [".webm", ".mp4"])
def test_an_audio_only_video_file_is_heard(page, suffix, tmp_path):
    path = tmp_path / f"clip{suffix}"
    write_encoded(path, speech("down two", 48000)[None], 48000)
    page.locator("#files").set_input_files(path)
    send(page)
    expect(replies(page)).to_have_text(["down two"])


def test_a_mistake_says_what_to_do_next_and_loses_nothing(page):
    alert = page.get_by_role("alert")
    send(page)
    expect(alert).to_have_text("Record a clip, add a file or type a message first.")
    send(page, "one <|audio|>")
    expect(alert).to_contain_text("Record or add a clip for it, or delete it.")
    add_file(page, b"not audio", "<b>notes.wav")
    send(page, "one")
    expect(alert).to_have_text(
        "<b>notes.wav is empty, damaged or not audio. Remove it, then record again or add another file."
    )
    expect(page.get_by_label("Message")).to_have_value("one")
    button(page, "Remove").click()
    add_file(page, "up")
    send(page)
    expect(page.locator(".turn .words")).to_have_text(["", "up"])


def test_stop_before_a_clip_is_refused_leaves_it_out_of_the_conversation(page):
    page.route("**/completions", lambda route: None, times=1)  # the request never gets an answer
    add_file(page, wav(np.zeros(9 * 16000)))
    with page.expect_request("**/completions"):
        send(page)
    button(page, "Stop").click()
    expect(page.locator(".assistant")).to_contain_text("the model will not see that turn")
    add_file(page, "up")
    send(page)
    expect(replies(page)).to_have_text(["", "up"])


@pytest.fixture(scope="module")
def served_with_tools(learnt):
    with serving(learnt[0], with_page=True, tools=json.dumps(TOOLS), max_new_tokens=60) as server:
        yield server


@pytest.fixture
def called(browser, served_with_tools):
    """The page on a phone, where a call awaits its result."""
    browser.set_viewport_size({"width": 390, "height": 760})
    browser.goto(served_with_tools.url)
    add_file(browser, "up")
    send(browser)
    expect(browser.locator(".call")).to_have_text('Calls walk{ "to": "up" }')
    expect(button(browser, "Send")).to_be_enabled()
    return browser


@pytest.mark.parametrize("by", ["Enter", "Send"])
def test_a_call_is_shown_as_one_and_takes_its_result_on_a_phone(called, by):
    called.get_by_label("Result").fill("arrived")
    if by == "Enter":
        called.get_by_label("Result").press("Enter")
    else:
        send(called)
    expect(replies(called)).to_have_text(["", "right"])
    expect(called.get_by_label("Result")).to_have_count(0)
    assert called.evaluate("document.documentElement.scrollWidth") == 390


def test_a_typed_result_outlasts_a_refused_send_and_goes_with_the_next(called):
    called.get_by_label("Result").fill("arrived")
    add_file(called, b"not audio")
    send(called)
    expect(called.get_by_role("alert")).to_contain_text("not audio")
    expect(called.get_by_label("Result")).to_be_visible()
    expect(called.get_by_label("Result")).to_have_value("arrived")
    button(called, "Remove").click()
    with called.expect_request("**/completions") as request:
        send(called, "go")
    _, call, result, asked = request.value.post_data_json["messages"]
    assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "arrived"}
    assert asked["content"] == [{"type": "text", "text": "go"}]
    expect(replies(called)).to_have_count(2)


def test_recording_by_keyboard_on_a_phone_keeps_the_focus_and_moves_no_button(page):
    page.set_viewport_size({"width": 390, "height": 760})
    places = [button(page, name).bounding_box() for name in ("Add file", "Send")]
    button(page, "Record").press("Enter")
    expect(button(page, "Finish recording")).to_be_focused()
    assert [button(page, name).bounding_box() for name in ("Add file", "Send")] == places
    page.keyboard.press("Enter")
    expect(button(page, "Remove")).to_be_visible()
    expect(button(page, "Record")).to_be_focused()


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page, served):
    page.set_viewport_size({"width": 390, "height": 320})
    turns = page.locator("#turns")

    def after_more_lines():
        height = turns.evaluate("turns => turns.scrollHeight")
        until(lambda: turns.evaluate("turns => turns.scrollHeight") > height + 30)
        return turns.evaluate("turns => turns.scrollTop")

    with served.endless(0.02):
        send(page, "up")
        assert after_more_lines() > 30
        turns.evaluate("turns => turns.scrollTop = 0")
        assert after_more_lines() == 0
        button(page, "Stop").click()
        until(lambda: served.load() == (0, 0))


@pytest.mark.parametrize("body", ["<html>Bad Gateway</html>", '{"detail": "Bad Gateway"}'])
def test_an_error_from_a_proxy_gets_a_plain_message_and_loses_nothing(page, body):
    page.route("**/completions", lambda route: route.fulfill(status=502, body=body), times=1)
    send(page, "up")
    expect(page.get_by_role("alert")).to_have_text(
        "The server answered with the error 502. Check that it is running, then try again."
    )
    expect(page.get_by_label("Message")).to_have_value("up")


def test_the_command_serves_the_page_on_loopback_with_infers_options(monkeypatch):
    given = []
    monkeypatch.setattr(running, "serve", lambda settings, at: given.append((settings, at.getsockname()[0])))
    demo.main(["--model", "mine", "--port", "0", "--top_k", "3", "--system_prompt", "Be brief.", "--constrain"])
    ((settings, host),) = given
    assert (settings.top_k, settings.constrain, host) == (3, True, "127.0.0.1")
