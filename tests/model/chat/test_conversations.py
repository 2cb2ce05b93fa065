"""The one mechanism that turns messages into tokens, and a reply's tokens back into a message."""

import json

import pytest
import transformers

from tests import tiny_models
from tests.chat_templates import (
    ASK,
    FILES,
    NO_TOOLS_TEMPLATE,
    ONE_CALL_A_TURN,
    RESULT,
    TOOLS,
    Family,
    calls,
    calls_in,
    family,
    says,
)
from ultravox.data.tokenization import END_OF_TURN
from ultravox.model.chat.chat_text import ChatText, read_template
from ultravox.model.chat.messages import read_messages, read_tools
from ultravox.model.input_errors import InputError

WALK = ("walk", {"steps": 12, "to": "up left"})
DIALOGUE = [ASK, calls(WALK), RESULT, says("there now"), {"role": "user", "content": "yes"}, says("yes")]
every_template = pytest.mark.parametrize("name", FILES)


def test_every_shared_template_is_tested(shared):
    assert {file.stem for file in (shared / "chat_templates").glob("*.jinja")} == set(FILES.values())


@every_template
@pytest.mark.parametrize("reply", [says("go up"), says(""), calls(WALK), calls(("halt", {}))], ids=str)
def test_a_reply_follows_the_prompt_of_generation_ends_once_and_reads_back(shared, name, reply):
    llm = family(shared, name)
    for turns in ([ASK], DIALOGUE[:3], DIALOGUE[:5]):
        sequence, prompt = llm.trained([*turns, reply], TOOLS), llm.prompt([*turns, reply], TOOLS)
        assert sequence.ids[: sequence.targets[0]].tolist() == llm.chat.encode_with_audio(prompt.text)
        learnt = sequence.ids[sequence.targets].tolist()
        assert [token in llm.stops for token in learnt] == [False] * (len(learnt) - 1) + [True]
        message = llm.reader.read(learnt, prompt, llm.stops).message
        assert (message["content"], message["reasoning_content"]) == (reply["content"] or "", None)
        assert calls_in(message) == calls_in({"tool_calls": []} | reply)
        assert message["finish_reason"] == ("tool_calls" if "tool_calls" in reply else "stop")


@every_template
def test_tools_calls_and_results_are_in_the_prompt(shared, name):
    text = family(shared, name).prompt(DIALOGUE, TOOLS).text
    assert "Walks somewhere." in text and "arrived" in text
    assert text.count("up left") == 2  # among the choices, and in the call


def test_smollm2_gets_our_template_which_says_so_and_leaves_other_rows_alone(shared, log):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat, turns = ChatText(tokenizer), read_messages(DIALOGUE[:4])
    plain = chat.render([ASK])
    assert "tool template" not in log.text
    assert chat.render(turns, TOOLS, for_reply=False) == (
        "<|im_start|>system\nCall a tool as @name key: value, key: value\n@walk (Walks somewhere.)\n"
        " to required: up | up left | down (Where.)\n steps: integer from 1 up to 20 (How far.)\n note: string (Why.)\n"
        "@halt (Stops.)<|im_end|>\n<|im_start|>user\none <|audio|><|im_end|>\n"
        "<|im_start|>assistant\n@walk steps: 12, to: up left<|im_end|>\n<|im_start|>user\nResult: arrived<|im_end|>\n"
        "<|im_start|>assistant\nthere now<|im_end|>\n"
    )
    assert "tool template" in log.text
    chat.adopt_tool_template()
    assert ChatText(tokenizer).render([ASK]) == plain


@pytest.mark.parametrize(
    ("listing", "wanted"), [("names", "@walk\n@halt"), ("arguments", "@walk to, steps, note\n@halt")]
)
def test_the_listing_of_tools_can_be_shortened_and_precedes_the_system_prompt(listing, wanted):
    text = Family(NO_TOOLS_TEMPLATE, tool_listing=listing).chat.render(
        [{"role": "system", "content": "Hi."}, ASK], TOOLS
    )
    assert text.startswith(f"<|im_start|>system\nTools:\n{wanted}\n\nHi.<|im_end|>")
    with pytest.raises(InputError, match="tool_listing is 'all'"):
        Family(NO_TOOLS_TEMPLATE, tool_listing="all")


def test_tools_go_in_the_users_turn_where_a_template_refuses_a_system_message():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    text = Family(refusal + NO_TOOLS_TEMPLATE, tool_listing="names").chat.render([ASK], TOOLS[1:])
    assert text.startswith("<|im_start|>user\nTools:\n@halt\n\none <|audio|><|im_end|>")


@every_template
def test_all_assistant_learns_each_turn_as_it_is_generated(shared, name):
    llm = family(shared, name)
    each = [llm.learnt(DIALOGUE[:end], TOOLS) for end in (2, 4, 6)]
    if name == "gptoss":
        each[1].pop()  # it replays a reply with an end that does not stop generation
    assert llm.text(llm.learnt(DIALOGUE, TOOLS, "all_assistant")) == "".join(map(llm.text, each))
    assert llm.text(llm.learnt(DIALOGUE, TOOLS, "last_assistant")) == llm.text(each[0]) + llm.text(each[2])
    ends = (llm.trained(DIALOGUE, TOOLS, "all_assistant").marks == END_OF_TURN).sum()
    assert ends == (2 if name == "gptoss" else 3)


@every_template
@pytest.mark.parametrize("mask", ["all_assistant", "after_audio", "all"])
def test_a_turn_of_weight_0_is_not_learnt(shared, name, mask):
    llm, messages = family(shared, name), [*DIALOGUE[:3], says("there now", weight=0), *DIALOGUE[4:]]
    assert "there now" in llm.text(llm.trained(messages, TOOLS, mask).ids)
    learnt = llm.text(llm.learnt(messages, TOOLS, mask))
    assert "there now" not in learnt and "12" in learnt


def test_a_row_ends_at_its_last_turn_that_is_learnt():
    llm = Family(NO_TOOLS_TEMPLATE)
    for tail in ([RESULT], [RESULT, says("no", weight=0)], [RESULT, says("no", weight=0), ASK, says("no", weight=0)]):
        assert llm.text(llm.learnt([ASK, calls(WALK), *tail])) == "@walk steps: 12, to: up left<|im_end|>"
    with pytest.raises(InputError, match="weight is not 0"):
        llm.trained([ASK, says("no", weight=0)])
    with pytest.raises(InputError, match="must be 0 or 1"):
        llm.trained([ASK, says("no", weight=0.5)])


@every_template
def test_several_calls_in_a_turn_read_back_or_are_refused(shared, name):
    llm, made = family(shared, name), [WALK, ("halt", {}), ("walk", {"to": "down"})]
    if name in ONE_CALL_A_TURN:
        with pytest.raises(InputError, match=r"only one call|single tool-call"):
            llm.trained([ASK, calls(*made)], TOOLS)
    else:
        message = llm.read_back([ASK, calls(*made)], TOOLS).message
        assert calls_in(message) == made and len({call["id"] for call in message["tool_calls"]}) == 3


@every_template
@pytest.mark.parametrize("kind", ["special", "added"])
def test_control_tokens_in_tools_calls_and_results_are_plain_text(shared, name, kind):
    llm = family(shared, name, kind)

    def markers_given(text):
        tools = json.loads(json.dumps(TOOLS).replace("Walks somewhere.", json.dumps(text)[1:-1]))
        call = calls(("walk", {"note": text}))
        messages = [ASK, call, RESULT | {"content": text}, call]
        assert calls_in(llm.read_back(messages, tools).message) == calls_in(call)
        return [token for token in llm.trained(messages, tools).ids if token in llm.chat.markers or token < 0]

    assert markers_given("".join(llm.chat.markers.values()) + "<|audio|>") == markers_given("plain")


@every_template
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("reply", [says("go up"), calls(WALK)], ids=["words", "call"])
def test_reasoning_is_learnt_in_one_closed_block_and_read_apart(shared, name, thinking, reply):
    llm = family(shared, name, enable_thinking=thinking)
    block = llm.chat.reasoning
    for reasoning in ("let me see", None):
        messages = [ASK, reply | {"reasoning_content": reasoning}]
        sequence = llm.trained(messages, TOOLS)
        turn = llm.text(sequence.ids[list(sequence.ids).index(-1) :])
        turn = turn[turn.find(block.opening) :] if block.opening in turn else turn.removeprefix(block.closing)
        assert turn.count(block.opening) == turn.count(block.closing) <= 1
        assert ("let me see" in llm.text(sequence.ids[sequence.targets])) == bool(reasoning)
        prompt = family(shared, name, enable_thinking=thinking or bool(reasoning)).prompt(messages, TOOLS)
        assert sequence.ids[: sequence.targets[0]].tolist() == llm.chat.encode_with_audio(prompt.text)
        read = llm.reader.read(sequence.ids[sequence.targets].tolist(), prompt, llm.stops)
        assert (read.reasoning, read.words, len(read.calls)) == (reasoning, reply["content"] or "", len(reply) - 2)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "smollm3", "glm"])
def test_reasoning_written_in_the_content_is_the_same_block(shared, name):
    llm = family(shared, name)
    apart = llm.trained([ASK, says("go", reasoning_content="hm")])
    assert llm.trained([ASK, says("<think>\nhm\n</think>\n\ngo")]).ids.tolist() == apart.ids.tolist()


@pytest.mark.parametrize("prefill", ["<think>\n", "<think>\n\n</think>\n\n"])
def test_a_block_that_the_template_prompts_with_and_never_replays_is_closed_once(prefill):
    llm = Family(NO_TOOLS_TEMPLATE + "{% if add_generation_prompt %}" + prefill + "{% endif %}")
    for reasoning in ("hm", ""):
        text = llm.text(llm.trained([ASK, says("go", reasoning_content=reasoning)]).ids)
        assert text.endswith(f"assistant\n<think>\n{reasoning}\n</think>\n\ngo<|im_end|>")


def test_mistrals_call_keeps_its_control_tokens_and_takes_any_id(shared):
    call = calls(WALK)
    call["tool_calls"][0]["id"] = "call_as_long_as_openais"
    llm, result = family(shared, "mistral"), RESULT | {"tool_call_id": "call_as_long_as_openais"}
    written = '[TOOL_CALLS]walk[CALL_ID]call00001[ARGS]{"steps": 12, "to": "up left"}'
    assert llm.read_back([ASK, call], TOOLS).text == written
    assert f"{written}</s>[TOOL_RESULTS]call00001" in llm.prompt([ASK, call, result, says("ok")], TOOLS).text


def test_gpt_oss_answers_with_its_final_channel(shared):
    llm = family(shared, "gptoss")
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>go up<|return|>"
    reply = llm.reader.read(llm.chat.encode(text), llm.prompt([ASK, says("")]), llm.stops)
    assert (reply.text, reply.reasoning) == ("go up", "hm")
    assert llm.text(llm.stops) == "<|return|><|call|>"


def test_gemma_4s_whole_call_token_is_under_loss(shared):
    llm = family(shared, "gemma4")
    learnt = llm.learnt([ASK, calls(("halt", {}))], TOOLS)
    assert learnt[0] == llm.chat.tokenizer.convert_tokens_to_ids("<|tool_call>")
    assert llm.text(learnt) == "<|tool_call>call:halt{}<tool_call|><|tool_response>"


def test_glms_replies_end_in_the_token_that_opens_the_next_turn(shared):
    llm = family(shared, "glm")
    assert llm.text(llm.stops) == "<|user|><|observation|>"
    assert llm.text(llm.learnt([ASK, says("go"), ASK, says("up")], mask="all_assistant")) == "\ngo<|user|>\nup<|user|>"


@pytest.mark.parametrize("name", ["phi3", "gemma3"])
def test_a_sentencepiece_reply_after_a_newline_has_the_templates_own_tokens(shared, name):
    llm, messages = family(shared, name, "sentencepiece"), [{"role": "user", "content": "one"}, says("go up")]
    ids = llm.trained(messages).ids.tolist()
    assert ids == llm.chat.tokenizer.apply_chat_template(messages, return_dict=False)[: len(ids)]
    assert llm.chat.tokenizer.convert_ids_to_tokens(llm.learnt(messages))[0] == "go"
    assert llm.read_back([ASK, says("a</s>b <|audio|>")]).text == "a</s>b <|audio|>"


@pytest.mark.parametrize("text", ["@walk to: up", "see\n@halt", "\\@halt", "mail me@home"])
def test_words_that_look_like_our_calls_stay_words(text):
    reply = Family(NO_TOOLS_TEMPLATE).read_back([ASK, says(text)], TOOLS)
    assert (reply.text, reply.words, reply.calls) == (text, text, [])


@every_template
def test_a_call_that_is_cut_off_is_no_call(shared, name):
    llm, messages = family(shared, name), [ASK, calls(WALK)]
    ids, prompt = llm.learnt(messages, TOOLS), llm.prompt(messages, TOOLS)
    for end in range(len(ids) - 1):
        message = llm.reader.read(ids[:end], prompt, llm.stops).message
        assert (message["tool_calls"], message["finish_reason"]) == ([], "length")


@every_template
def test_a_reply_streams_only_what_it_will_keep(shared, name):
    llm = family(shared, name, "text", enable_thinking=True)
    for reply in (says("é up", reasoning_content="hm"), calls(WALK, reasoning_content="hm")):
        ids, prompt = llm.learnt([ASK, reply], TOOLS), llm.prompt([ASK, reply], TOOLS)
        shown = [llm.reader.read_so_far(ids[:end], prompt) for end in range(len(ids))]
        assert shown[-1] == (reply["content"] or "") and all(shown[-1].startswith(part) for part in shown)


def test_a_tokenizers_response_template_reads_a_spelling_that_its_chat_template_never_writes():
    llm = Family(tiny_models.CHAT_TEMPLATE)
    call = {"open": "<use>", "close": "</use>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"content": "text"}}
    llm.chat.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    ids = llm.chat.encode('ok<use>{"name": "walk", "arguments": {"to": "up"}}</use><|im_end|>')
    message = llm.reader.read(ids, llm.prompt([ASK, says("")], TOOLS), llm.stops).message
    assert (message["content"], calls_in(message)) == ("ok", [("walk", {"to": "up"})])


def test_a_tool_may_be_a_python_function_and_a_malformed_one_is_refused():
    def halt():
        """Stops."""

    assert read_tools([halt])[0]["function"]["description"] == "Stops."
    for tools in ([{"type": "function"}], [{"name": "halt", "parameters": ["to"]}], {"name": "halt"}):
        with pytest.raises(InputError, match="must be"):
            read_tools(tools)


def test_a_chat_template_may_be_a_file_and_is_never_a_files_name(tmp_path):
    (tmp_path / "my.jinja").write_text(NO_TOOLS_TEMPLATE)
    assert read_template(str(tmp_path / "my.jinja")) == read_template(NO_TOOLS_TEMPLATE) == NO_TOOLS_TEMPLATE
    with pytest.raises(InputError, match=r"neither Jinja text nor a file.*absent\.jinja"):
        read_template("absent.jinja")
