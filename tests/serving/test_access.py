"""Nobody gets in by default: no other site's page, and no other machine."""

import subprocess

import httpx
import pytest

from tests.serving.servers import serving
from ultravox.model.input_errors import InputError
from ultravox.serving.running import key_for, tls_options
from ultravox.serving.settings import ServeSettings


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:80", "origin": "http://localhost:80"}, 200),
        ({"host": "[::1]:80"}, 200),
        ({"host": "site.example"}, 403),
        ({"host": "localhost.site.example", "origin": "http://localhost.site.example"}, 403),
        ({"host": "["}, 403),
        ({"origin": "https://site.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_server_with_no_key_answers_only_to_its_own_names_and_pages(served, headers, status):
    body = {"messages": [{"role": "user", "content": "go"}], "max_tokens": 1}
    assert served.http.post("/v1/chat/completions", json=body, headers=headers).status_code == status
    assert served.http.get("/", headers=headers).status_code == status


def test_beyond_loopback_a_key_is_made_and_printed_unless_none_is_asked_for(log, monkeypatch):
    monkeypatch.delenv("ULTRAVOX_API_KEY", raising=False)
    made = key_for(ServeSettings(), "0.0.0.0")
    assert len(made) >= 32 and made in log.text and made != key_for(ServeSettings(), "::")
    assert key_for(ServeSettings(api_key="mine"), "0.0.0.0") == "mine"
    assert key_for(ServeSettings(no_api_key=True), "0.0.0.0") is key_for(ServeSettings(), "127.0.0.1") is None


def test_it_serves_https_and_answers_to_the_names_that_it_is_given(learnt, tmp_path):
    pem = str(tmp_path / "both.pem")
    with pytest.raises(InputError, match="tls_cert"):
        tls_options(ServeSettings(tls_cert=pem))
    words = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=a", "-keyout", "-", "-out", "-"]
    (tmp_path / "both.pem").write_bytes(subprocess.run(words, capture_output=True, check=True).stdout)
    with serving(learnt[0], tls_cert=pem, allowed_hosts=["Speech.example"]) as server:
        url = server.url.replace("http", "https") + "/v1/models"
        assert httpx.get(url, verify=False, headers={"host": "speech.example"}).status_code == 200
