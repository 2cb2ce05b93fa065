"""Has another LLM say whether each reply is right."""

import json
import re
from typing import Any

from ultravox.evaluation.estimates import Answer, Measurement
from ultravox.inference.text_models import Chat, ServerModel, open_text_model
from ultravox.model.input_errors import InputError
from ultravox.model.messages import as_literal
from ultravox.model.model_files import read_backbone_config

_CRITERION = "Does the reply answer the question correctly, in agreement with the reference?"
_BATCH_SIZE = 8
_VERDICT_TOKENS = 16


def check_judge(args: dict[str, Any]) -> None:
    if not args.get("model"):
        raise InputError(
            "The judge needs eval_config.args.model: an LLM's Hub id or folder, or its name on server_url."
        )
    if args.get("server_url"):
        ServerModel(args["server_url"], args["model"])
    else:
        read_backbone_config(args["model"], "judge")


def _chat(answer: Answer, criterion: str) -> Chat:
    # As JSON, so that no reply can end its own quotation and pose as the instruction.
    case = json.dumps(
        {"question": answer.question, "reference": answer.reference, "reply": answer.prediction}, ensure_ascii=False
    )
    return Chat([{"role": "user", "content": as_literal(f"{case}\n\n{criterion} Answer with one word: yes or no.")}])


def judge(_name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    model, criterion = open_text_model(args["model"], args.get("server_url")), args.get("criterion") or _CRITERION
    verdicts = []
    for start in range(0, len(answers), _BATCH_SIZE):
        chats = [_chat(answer, criterion) for answer in answers[start : start + _BATCH_SIZE]]
        for reply in model.reply(chats, args.get("max_tokens") or _VERDICT_TOKENS):
            verdict = re.search(r"\b(yes|no)\b", reply.words.rpartition("</think>")[2].lower())
            verdicts.append(verdict[1] if verdict else None)
    details = {"unclear_verdicts": verdicts.count(None), "signature": f"{args['model']}: {criterion}"}
    return Measurement.of_hits([verdict == "yes" for verdict in verdicts], details)
