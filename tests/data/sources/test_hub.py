"""Opening Hub data sets with the real `datasets`, against a stand-in for the Hub."""

import json
from pathlib import Path

import pytest

from tests.data.formats import write_repository
from tests.mock_hub import MockDataHub
from tests.mock_servers import serving
from ultravox.cli.launcher import launch
from ultravox.data.sources import hub

LIMITED = 429, {"error": "slow down"}, {"Retry-After": 0}


def test_one_rank_asks_the_hub_and_waits_out_its_limit(tmp_path, monkeypatch):
    shards = [[{"text": f"{shard}-{row}"} for row in range(3)] for shard in range(2)]
    write_repository(tmp_path / "repository", "en", {"train": shards})
    limited = []

    def refuse(path):
        if path.startswith("/api/datasets/me/speech") and not limited:
            return limited.append(path) or LIMITED
        return LIMITED if "/me/busy" in path else (501, {}, {}) if "/me/broken" in path else None

    with serving(MockDataHub(tmp_path / "repository", refuse)) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hub"}
        for name, value in (variables | {"HF_HUB_OFFLINE": 0, "HF_UPDATE_DOWNLOAD_COUNTS": 0}).items():
            monkeypatch.setenv(name, str(value))
        names = ["me/speech", "me/absent", "me/broken", "me/busy"]
        launch([str(Path(__file__).with_name("open_on_hub.py")), str(tmp_path), *names], 2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    found = first["found"]
    assert second == {"found": found, "asked": []}
    assert found["me/speech"] == ["1-2", "1-2"]
    assert first["asked"].count("me/speech") == 2, "once in vain, and once for both sets"
    assert "Waiting 0 s, to ask again for me/speech" in (tmp_path / "log-0").read_text()
    assert "Check the name" in found["me/absent"] and "status 501" in found["me/broken"]
    assert "too many (429)" in found["me/busy"] and "Check the name" not in found["me/busy"]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"RateLimit": '"api";r=0;t=55'}, 56), ({"Retry-After": "30"}, 30), ({"Retry-After": "soon"}, 60), ({}, 60)],
)
def test_the_wait_is_as_long_as_the_hub_says(headers, seconds, monkeypatch):
    import httpx

    replies, slept = [(200, {}, {}), (429, {}, headers)], []
    monkeypatch.setattr(hub.time, "sleep", slept.append)
    with serving(lambda *_: replies.pop()) as url:
        reply = hub.within_rate_limit(lambda: httpx.get(url, trust_env=False).raise_for_status(), "a set")
    assert (reply.status_code, slept) == (200, [seconds])
