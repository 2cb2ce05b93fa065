import pytest

from tests import runs
from tests.chat_templates import NO_TOOLS_TEMPLATE, RESULT, TOOLS, calls, says
from tests.recordings import speech, write_rows
from tests.serving.servers import PROMPT, TEXTS, serving, wav


@pytest.fixture(scope="session")
def learnt(tmp_path_factory):
    """A model that knows some conversations by heart, and their manifest.

    It transcribes, says a clip's first word again when told "go", and with tools makes calls.
    """
    folder = tmp_path_factory.mktemp("served")
    for text in TEXTS:
        (folder / f"{text}.wav").write_bytes(wav(speech(text)))
    asked, again = {"role": "user", "content": PROMPT}, {"role": "user", "content": "go"}
    rows = [{"audio": f"{text}.wav", "messages": [asked, says(text)]} for text in TEXTS]
    for row, text in zip(rows[1:3], TEXTS[1:3], strict=True):
        row["messages"] += [again, says(text.split()[0])]
    both = [{"role": "user", "content": "<|audio|> and <|audio|>"}, says("two up")]
    rows.append({"audio": ["two one.wav", "up.wav"], "messages": both})
    walk = [calls(("walk", {"to": "up"})), RESULT, says("right")]
    rows.append({"audio": "up.wav", "messages": [asked, *walk], "tools": TOOLS})
    two_calls = calls(("walk", {"to": "down"}), ("halt", {}))
    rows.append({"audio": "down two.wav", "messages": [asked, two_calls], "tools": TOOLS})
    (folder / "my.jinja").write_text(NO_TOOLS_TEMPLATE)
    keys = {"chat_template": folder / "my.jinja", "chat_template_kwargs": {"tool_listing": "names"}}
    keys |= {"loss_mask_type": "all_assistant", "text_model_lora_config": {"unfreeze_layers": [".*"]}}
    manifest = write_rows(folder / "rows.jsonl", rows)
    return runs.train(folder / "run", manifest, **keys, max_steps=130), manifest


@pytest.fixture(scope="session")
def served(learnt):
    with serving(learnt[0], with_page=True, max_body_mb=1, max_audio_duration_secs=8, max_new_tokens=2000) as server:
        yield server
