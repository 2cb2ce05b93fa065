"""Seeded dialogues, through every published template."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat_templates import ASK, FILES, RESULT, TOOLS, calls, calls_in, family, says

PIECES = ["go", "up left", "é中", "007", '"', "\\", "{{ x }}", "{", "}", ",", "a: b", "<|im_end|>", "</s>", "[INST]"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map(lambda pieces: " ".join(["yes", *pieces, "no"]))
ARGUMENTS = st.fixed_dictionaries(
    {"to": st.sampled_from(["up", "up left"])}, optional={"steps": st.integers(1, 20), "note": TEXTS}
)
CALLS = ARGUMENTS.map(lambda arguments: calls(("walk", arguments)))
QUESTIONS = st.just(ASK) | TEXTS.map(lambda text: {"role": "user", "content": text})
EXCHANGES = st.tuples(QUESTIONS, TEXTS.map(says)) | st.tuples(QUESTIONS, CALLS, st.just(RESULT), TEXTS.map(says))


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(earlier=st.lists(EXCHANGES, max_size=2), reply=TEXTS.map(says) | CALLS)
def test_any_reply_is_learnt_after_the_prompt_of_generation_and_reads_back(shared, name, earlier, reply):
    llm, messages = family(shared, name), [*(turn for exchange in earlier for turn in exchange), ASK, reply]
    sequence, prompt = llm.trained(messages, TOOLS), llm.prompt(messages, TOOLS)
    assert sequence.ids[: sequence.targets[0]].tolist() == llm.chat.encode_with_audio(prompt.text)
    assert (sequence.ids < 0).sum() == messages.count(ASK)
    learnt = sequence.ids[sequence.targets].tolist()
    assert [token in llm.stops for token in learnt] == [False] * (len(learnt) - 1) + [True]
    message = llm.reader.read(learnt, prompt, llm.stops).message
    assert message["content"] == (reply["content"] or "")
    assert calls_in(message) == calls_in({"tool_calls": []} | reply)
