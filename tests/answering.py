"""Asks a model through the engine, in this process."""

import torch

from ultravox.engine.forward import listening
from ultravox.engine.generate.responder import Responder, answering, drain, scheduler_for
from ultravox.engine.generate.rows import Row
from ultravox.model.listening.heard_clips import AskedClip
from ultravox.model.listening.hint_config import Cue
from ultravox.model.request import Options, PreparedRequest, Request
from ultravox.serving.chat_session import ChatSession
from ultravox.serving.opening import load_model


def loaded(folder, data_type="float32"):
    return load_model(str(folder), "cpu", data_type)


def session(runner, processor, system_prompt=None, hot_words=(), **options):
    opening = Request(system_prompt=system_prompt, hot_words=hot_words, options=Options(**options))
    return ChatSession(Responder(runner, processor, 1, 10_000), opening)


def replies(runner, processor, requests):
    responder = Responder(runner, processor, len(requests))
    return responder.answer(list(map(responder.preparer.check, requests)))


def listen(runner, processor, waveforms, hot_words=(), hints=True):
    return listening.listen(runner, processor, [AskedClip.of(one, Cue(tuple(hot_words)), hints) for one in waveforms])


def continued(runner, prompts, tokens):
    """The ids that follow each prompt of text."""
    none = torch.zeros(0, runner.model.multi_modal_projector.text_width)
    options = Options(max_new_tokens=tokens, stop_ids=runner.model.stop_ids)
    rows = [Row(PreparedRequest(ids, none, options)) for ids in prompts]
    with answering(runner):
        drain(scheduler_for(runner, len(rows)), rows)
    return [row.reply for row in rows]
