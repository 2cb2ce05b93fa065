"""Has another LLM say whether each reply is right."""

import dataclasses
import json
import logging
import re
from typing import Any

import numpy as np

from ultravox.data.data_set import DataSet
from ultravox.evaluation.metrics.estimates import Answer, Measurement, ratio
from ultravox.evaluation.references.text_models import Chat, LocalModel, ServerModel
from ultravox.evaluation.settings import JudgeSettings
from ultravox.model.chat.messages import as_literal
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.weights.model_files import read_backbone_config
from ultravox.runtime.hardware import own_device
from ultravox.runtime.progress import tracked

log = logging.getLogger(__name__)

_CRITERION = "Does the reply answer the question correctly, in agreement with the reference?"
_BATCH_SIZE = 8
_MAX_UNCLEAR_SHARE = 0.05
# A server's model may reason before it answers, and cannot be told not to in one way that all servers know.
_LOCAL_TOKENS, _SERVER_TOKENS = 16, 1024


def with_judge(sets: list[DataSet], named: JudgeSettings) -> list[DataSet]:
    """Gives the judge that eval_judge names to each set that is scored by one."""
    given = {key: value for key, value in vars(named).items() if value}
    # A set's own server does not serve another judge's model.
    replaced = vars(named) if named.model else given

    def judged(one: DataSet) -> DataSet:
        if (config := one.entry.eval_config) is None or config.metric.strip().lower() != "judge":
            return one
        args = {key: value for key, value in config.args.items() if key not in replaced} | given
        entry = dataclasses.replace(one.entry, eval_config=dataclasses.replace(config, args=args))
        return dataclasses.replace(one, entry=entry)

    found = [judged(one) for one in sets]
    if given and sets and all(new is old for new, old in zip(found, sets, strict=True)):
        log.warning("eval_judge is unused, as no set of eval_sets has the metric judge.")
    return found


def check_judge(args: dict[str, Any]) -> None:
    if not args.get("model"):
        raise InputError(
            "A set is scored by a judge, and none is named. Give --eval_judge.model, an LLM's Hub id or folder. For an "
            "OpenAI-compatible server, give the model's name there and --eval_judge.server_url."
        )
    if args.get("server_url"):
        ServerModel(args["server_url"], args["model"])
    elif args.get("options"):
        raise InputError("A judge's options are fields of a server's request, so they need its server_url.")
    else:
        read_backbone_config(args["model"], "judge")


def _chat(answer: Answer, criterion: str) -> Chat:
    # As JSON, so that no reply can end its own quotation and pose as the instruction.
    case = json.dumps(
        {"question": answer.question, "reference": answer.reference, "reply": answer.prediction}, ensure_ascii=False
    )
    return Chat([{"role": "user", "content": as_literal(f"{case}\n\n{criterion} Answer with one word: yes or no.")}])


def _verdict(reply: Reply | InputError) -> str | None:
    """Reasoning says both words on its way, so one that was cut off holds no verdict."""
    if isinstance(reply, InputError):
        return None
    words = reply.words.rpartition("</think>")[2].partition("<think>")[0]
    verdict = re.search(r"\b(yes|no)\b", words.lower())
    return verdict[1] if verdict else None


def judge(_name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    url, criterion = args.get("server_url"), args.get("criterion") or _CRITERION
    model = (
        ServerModel(url, args["model"], args.get("options")) if url else LocalModel(args["model"], own_device("auto"))
    )
    max_tokens = args.get("max_tokens") or (_SERVER_TOKENS if url else _LOCAL_TOKENS)
    replies: list[Reply | InputError] = []
    starts = range(0, len(answers), _BATCH_SIZE)
    for start in tracked(starts, "Judging", len(starts), "batch"):
        replies += model.reply(
            [_chat(answer, criterion) for answer in answers[start : start + _BATCH_SIZE]], max_tokens
        )
    verdicts = list(map(_verdict, replies))
    if (unclear := verdicts.count(None)) > _MAX_UNCLEAR_SHARE * len(verdicts):
        example = replies[verdicts.index(None)]
        raise InputError(
            f"The judge said neither yes nor no of {unclear} of {len(verdicts)} replies. If it reasons first, raise "
            f"eval_judge.max_tokens. For example: {example.text if isinstance(example, Reply) else example!s:.300}"
        )
    if unclear:
        log.warning("The judge said neither yes nor no of %d replies, which are left out of the score.", unclear)
    details = {"unclear_verdicts": unclear, "signature": f"{args['model']}: {criterion}"}
    counts = np.array([[verdict == "yes", verdict is not None] for verdict in verdicts], int)
    return Measurement(counts, ratio, [float(verdict == "no") for verdict in verdicts], details)
