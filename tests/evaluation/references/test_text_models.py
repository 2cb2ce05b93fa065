import json
import time

import pytest

from tests.mock_servers import serving
from ultravox.evaluation.references.text_models import Chat, ServerModel

CHATS = [Chat([{"role": "user", "content": "go"}])]
YES = 200, {"choices": [{"message": {"content": "yes"}}]}, {}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")


@pytest.mark.parametrize(("status", "asked_for", "waited"), [(429, "30", 30), (408, "2", 2)])
def test_a_busy_server_is_waited_for_as_long_as_it_asks(status, asked_for, waited, monkeypatch):
    answers, waits = iter([(status, {}, {"Retry-After": asked_for}), YES]), []
    with serving(lambda *_: next(answers)) as url:
        monkeypatch.setattr(time, "sleep", waits.append)
        assert ServerModel(url, "m").reply(CHATS, 5)[0].text == "yes"
    assert sum(waits) == pytest.approx(waited, abs=1)


def test_a_model_that_refuses_max_tokens_and_a_temperature_is_asked_its_own_way_from_then_on():
    asked = []

    def handle(_method, _path, _headers, body):
        asked.append(json.loads(body))
        refused = [name for name in ("temperature", "max_tokens") if name in asked[-1]]
        return (400, {"error": {"message": f"Unsupported parameter: '{refused[0]}'."}}, {}) if refused else YES

    with serving(handle) as url:
        model = ServerModel(url, "m")
        assert [model.reply(CHATS, 5)[0].text for _ in range(2)] == ["yes", "yes"]
    assert [request.get("max_completion_tokens") for request in asked] == [None, None, 5, 5]


@pytest.mark.parametrize(
    ("url", "has_key"),
    [
        ("https://llm.example/v1", True),
        ("http://localhost:8000/v1", True),
        ("http://127.0.0.1:8000/v1", True),
        ("http://[::1]:8000/v1", True),
        ("http://llm.example/v1", False),
        ("http://192.0.2.1:8000/v1", False),
        ("http://localhost.llm.example/v1", False),
        ("http://127.0.0.1@llm.example/v1", False),
    ],
)
def test_the_key_is_only_for_https_or_this_machine(url, has_key):
    """No request is made."""
    assert ("secret" in str(ServerModel(url, "m").client.auth_headers)) == has_key


def test_neither_a_proxy_nor_the_target_of_a_redirect_hears_the_key(monkeypatch):
    heard = {}

    def hearing(name, answer):
        return lambda _method, _path, headers, _body: heard.update({name: "secret" in str(headers)}) or answer

    with serving(hearing("other", YES)) as other, serving(hearing("proxy", YES)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with serving(hearing("server", (307, {}, {"Location": other}))) as url:
            assert ServerModel(url, "m").reply(CHATS, 5)[0].text == "yes"
    assert heard == {"server": True, "other": False}
