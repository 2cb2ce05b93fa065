import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny_models
from tests.data.opened import conversations
from tests.recordings import spoken_rows, write_rows
from ultravox import api
from ultravox.data.conversations import read_conversation
from ultravox.data.settings import SetEntry
from ultravox.data.sources.records import Record
from ultravox.data.tokenization import END_OF_TURN, ChatTokenizer
from ultravox.model.chat.chat_text import AUDIO_ID, ChatText
from ultravox.model.input_errors import InputError

TALK = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "yes"},
    {
        "role": "user",
        "content": [{"type": "text", "text": "go "}, {"type": "input_audio"}, {"type": "text", "text": " up"}],
    },
    {"role": "assistant", "content": "left right"},
]


def tokenized(row, template=None, entry=None, **options):
    tokenizer = copy.deepcopy(tiny_models.tokenizer()) if template else tiny_models.tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    conversation = read_conversation(
        Record({"audio": "a.wav", "text": "two"} | row, "rows", 1), entry or SetEntry("set")
    )
    return ChatTokenizer(ChatText(tokenizer), **options)(conversation)


def under_loss(sequence):
    return tiny_models.tokenizer().decode(sequence.ids[sequence.targets].tolist())


@pytest.mark.parametrize(
    ("mask", "wanted", "ends"),
    [
        ("last_assistant", "left right<|im_end|>", 1),
        ("all_assistant", "yes<|im_end|>left right<|im_end|>", 2),
        ("after_audio", " up<|im_end|>\n<|im_start|>assistant\nleft right<|im_end|>", 1),
    ],
)
def test_each_mask_marks_the_same_tokens_for_student_and_teacher(mask, wanted, ends):
    chat = tokenized({"messages": TALK}, loss_mask_type=mask)
    assert under_loss(chat.with_clips([[AUDIO_ID] * 9])) == under_loss(chat.with_transcripts()) == wanted
    assert (chat.sequence.marks == END_OF_TURN).sum() == ends


def test_the_mask_all_leaves_out_only_the_audio_and_the_first_token():
    row = tokenized({"messages": TALK}, loss_mask_type="all").with_clips([[AUDIO_ID] * 9])
    assert len(row.targets) == len(row.ids) - 10


@pytest.mark.parametrize(("limit", "wanted"), [(1, "go"), (2, "go up<|im_end|>")])
def test_a_cut_reply_has_no_end_of_turn(limit, wanted):
    chat = tokenized({"text": "go up"}, max_reply_tokens=limit + len(tiny_models.tokenizer().encode("go")) - 1)
    assert under_loss(chat.sequence) == wanted
    assert chat.reply_was_cut == (END_OF_TURN not in chat.sequence.marks) == (limit == 1)


@pytest.mark.parametrize("limit", [None, 50])
def test_a_reply_that_respond_cut_has_no_end_of_turn_even_once_packed(limit, tmp_path):
    rows = [row | {"response": "go up"} for row in spoken_rows(tmp_path, 2)]
    rows[0]["response_was_cut"] = True
    packed = api.pack(input=write_rows(tmp_path / "a.jsonl", rows), output=tmp_path / "packed")
    tokenizer = ChatTokenizer(ChatText(tiny_models.tokenizer()), max_reply_tokens=limit)
    cut, whole = (tokenizer(row).sequence for row in conversations(packed))
    assert (under_loss(cut), under_loss(whole)) == ("go up", "go up<|im_end|>")
    assert END_OF_TURN not in cut.marks


def test_the_mark_of_a_cut_is_for_the_last_reply_alone():
    unlearnt = {"messages": [*TALK[:3], TALK[3] | {"weight": 0}], "response_was_cut": True}
    assert under_loss(tokenized(unlearnt).sequence) == "yes<|im_end|>"
    assert under_loss(tokenized({"response_was_cut": True}).sequence) == "two<|im_end|>"
    assert under_loss(tokenized({"response": "go", "response_was_cut": "FALSE"}).sequence) == "go<|im_end|>"
    with pytest.raises(InputError, match="before its answer began"):
        tokenized({"response": "", "response_was_cut": True})


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["<|audio|>", "<|im_end|>", "<|im_start|>", "{{ x }}", "{%", "é", "a b", "<|"]), min_size=1
    ),
    st.booleans(),
)
def test_control_text_in_a_transcript_stays_text(parts, templated):
    text = "".join(parts)
    entry = (
        SetEntry("set", user_template="{{ text }} <|audio|>", assistant_template="{{ text }}") if templated else None
    )
    chat = tokenized({"text": text}, entry=entry)
    assert under_loss(chat.sequence) == text + "<|im_end|>"
    assert (chat.sequence.ids == AUDIO_ID).sum() == 1
    assert (chat.with_transcripts().ids == 2).sum() == 2
    assert tiny_models.tokenizer().decode(chat.transcripts[0]) == text


CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "go", "arguments": '{"to": 1}'}}],
}
TOOLS = [{"type": "function", "function": {"name": "go"}}]


def test_tools_are_shown_and_a_tool_call_is_learnt():
    chat = tokenized({"messages": [TALK[2], CALL], "tools": TOOLS})
    assert under_loss(chat.sequence) == '<call>{"name": "go", "arguments": {"to": 1}}</call><|im_end|>'
    assert "tools\n[" in tiny_models.tokenizer().decode(chat.with_transcripts().ids.tolist())
    answered = tokenized(
        {"messages": [TALK[2], CALL, {"role": "tool", "content": "one"}, TALK[3]]}, loss_mask_type="all_assistant"
    )
    assert under_loss(answered.sequence).endswith("</call><|im_end|>left right<|im_end|>")


def test_a_call_before_the_last_reply_is_learnt_by_default_unless_its_weight_is_0():
    def learnt(call):
        messages = [*TALK[:3], call, {"role": "tool", "content": "one"}, TALK[3]]
        chat = tokenized({"messages": messages, "tools": TOOLS})
        assert under_loss(chat.with_transcripts()) == under_loss(chat.sequence)
        return under_loss(chat.sequence)

    assert learnt(CALL) == '<call>{"name": "go", "arguments": {"to": 1}}</call><|im_end|>left right<|im_end|>'
    assert learnt(CALL | {"weight": 0}) == "left right<|im_end|>"


def test_a_template_that_drops_tool_calls_gets_ours(log):
    chat = tokenized({"messages": [TALK[2], CALL]}, "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    assert under_loss(chat.sequence) == "@go to: 1<|im_end|>"
    assert "ultravox's tool template" in log.text


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}",
        tiny_models.CHAT_TEMPLATE + "{% if add_generation_prompt %}<think></think>{% endif %}",
    ],
)
def test_the_reply_follows_the_generation_prompt_and_ends(template):
    assert under_loss(tokenized({}, template).sequence) == "two<|im_end|>"
