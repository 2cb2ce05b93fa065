"""Finds how a run's rows ask their question, so that the saved model can ask it the same way."""

import collections
import contextlib
import itertools
import json
import logging

from ultravox.data.conversations import Conversation, read_conversation
from ultravox.data.data_set import DataSet
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT, uses_tools
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import REPLY, TRANSCRIPT, UltravoxConfig
from ultravox.model.request import default_prompt
from ultravox.model.steering.call_constraint import CallConstraint, require_llguidance

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 200


def _sample(sets: list[DataSet]) -> list[tuple[Conversation, float]]:
    """Conversations, each with the number of an epoch's rows that it stands for."""
    sample = []
    for data_set in sets:
        rows = data_set.sample(_SAMPLED_ROWS)
        for row in rows:
            with contextlib.suppress(InputError):  # the run itself lists the rows that it cannot use
                sample.append((read_conversation(row.record, row.entry), data_set.size * data_set.weight / len(rows)))
    return sample


def _way_of_asking(conversation: Conversation) -> dict[str, object]:
    first = conversation.turns[0]
    prompt = next(turn["content"] for turn in conversation.turns if AUDIO_PLACEHOLDER in turn["content"])
    return {
        "default_prompt": prompt if prompt.count(AUDIO_PLACEHOLDER) == 1 and prompt != DEFAULT_PROMPT else None,
        "default_system_prompt": first["content"] if first["role"] == "system" else None,
        "default_tools": conversation.tools or None,
    }


def _task(config: UltravoxConfig, sample: list[tuple[Conversation, float]]) -> str | None:
    """What most rows with the model's default prompt teach. Without a transcript, words may be either."""
    prompt, weights = default_prompt(config), collections.defaultdict[str | None, float](float)
    for conversation, weight in sample:
        if conversation.turns[-1]["content"] == prompt and (reply := conversation.reply):
            if said := conversation.transcripts:
                weights[TRANSCRIPT if reply["content"] == said[-1] else REPLY] += weight
            else:
                weights[REPLY if reply.get("tool_calls") else None] += weight
    return next((task for task in weights if weights[task] > sum(weights.values()) / 2), REPLY)


def _record_calls_after_results(config: UltravoxConfig, conversations: list[Conversation]) -> None:
    """Only an LLM that is tuned on tools can unlearn what to do after a result."""
    tuning = config.text_model_lora_config or {}
    if config.default_tools and (tuning.get("r") or tuning.get("unfreeze_layers")):
        pairs = (pair for conversation in conversations for pair in itertools.pairwise(conversation.messages))
        goes_on = any(result["role"] == "tool" and reply.get("tool_calls") for result, reply in pairs)
        config.calls_after_results = goes_on or bool(config.calls_after_results)


def adopt_conversations(processor: UltravoxProcessor, train_sets: list[DataSet]) -> None:
    """Give the model a template that carries the rows' tools, and as defaults what most rows with audio share."""
    sample = _sample(train_sets)
    if any(uses_tools(conversation.messages, conversation.tools) for conversation, _ in sample):
        processor.chat.adopt_tool_template()
    counts: dict[str, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for conversation, weight in sample:
        for key, value in _way_of_asking(conversation).items() if conversation.clips else ():
            counts[key][json.dumps(value, ensure_ascii=False)] += weight
    for key, weights in counts.items():
        commonest, weight = max(weights.items(), key=lambda item: item[1])
        shared = weight > sum(weights.values()) / 2
        setattr(processor.config, key, json.loads(commonest) if shared else None)
        if not shared:
            log.info("The model gets no %s, as none is shared by most training rows.", key)
        elif getattr(processor.config, key) is not None:
            log.info("The model's %s is that of its training rows: %.100s", key, commonest)
    if counts:
        processor.config.task = _task(processor.config, sample)
        _record_calls_after_results(processor.config, [conversation for conversation, _ in sample])
    if processor.config.constrain:  # so that a schema or a missing package is refused now, not after training
        require_llguidance()
        if tools := processor.config.default_tools:
            CallConstraint(processor.replies, tools, processor.replies.writer.stop_ids)
