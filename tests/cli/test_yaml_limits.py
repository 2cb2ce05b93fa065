import pytest

from ultravox import api
from ultravox.cli.layered_settings import over_files, read_flags
from ultravox.model.input_errors import InputError
from ultravox.training.setup.settings import TrainSettings


def settings_in(text, folder):
    (folder / "a.yaml").write_text("text_model: a\naudio_model: b\ntrain_sets: [c.jsonl]\n" + text)
    return api.train_settings(over_files({"config_path": folder / "a.yaml"}))


def chain(links, width):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * width}]\n" for n in range(links))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("run_tags: " + "[" * 100_000, "nested more than 50 deep"),
        (chain(2000, 1), "nested more than 50 deep"),
        (chain(30, 9), "aliases multiply"),
        ("run_tags: &a [*a]", "alias stands inside"),
        ("#" * (2 << 20), "over 1 MiB"),
        ("seed: 4294967296", "seed must be below 4294967296"),
        ("seed: 1e30", "seed is too large"),
        ("seed: 0x" + "f" * 9000, "over 100 digits"),
        ("seed: !!bool maybe", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_past_a_limit_gets_one_short_message(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as caught:
        settings_in(text, tmp_path)
    assert len(str(caught.value)) < 600


def test_a_date_stays_the_text_that_was_written(tmp_path):
    found = settings_in("exp_name: 2026-13-45\nchat_template_kwargs: {date_string: 2026-01-05}", tmp_path)
    assert (found.exp_name, found.chat_template_kwargs["date_string"]) == ("2026-13-45", "2026-01-05")


def test_a_flags_yaml_has_the_same_limits():
    with pytest.raises(InputError):
        read_flags(TrainSettings, ["--train_sets", "[" * 5000], "train", None)
