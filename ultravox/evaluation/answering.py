"""Has the ranks answer every row of a set, in batches of similar length, and keeps each finished round on disk."""

import dataclasses
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ultravox.data.augment.augmentation import Augmentation, augment
from ultravox.data.conversations import Conversation, read_conversation
from ultravox.data.data_set import DataSet, SkippedRow
from ultravox.data.settings import EvalConfig
from ultravox.data.sources.records import estimated_seconds
from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.questions import Question, questions_of
from ultravox.model.chat.messages import with_transcripts
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.request import CheckedRequest, Options, Preparer, Request
from ultravox.runtime.journal import Journal
from ultravox.runtime.progress import tracked
from ultravox.runtime.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Asked:
    """A row's request, and the pieces that the model takes it in."""

    request: Request
    pieces: list[CheckedRequest]


Respond = Callable[[list[Asked]], list[Reply]]
# A row's number in its set, and that of the message in the row.
Place = tuple[int, int]


@dataclass
class Answers:
    """`skipped` is by row number. `seconds` is the time that answering took."""

    answered: dict[Place, Answer] = field(default_factory=dict)
    skipped: dict[int, SkippedRow] = field(default_factory=dict)
    audio_seconds: float = 0.0
    seconds: float = 0.0

    def add(self, record: dict[str, Any]) -> None:
        for part in record["parts"]:
            self.answered |= {(index, turn): Answer(**values) for index, turn, values in part["answered"]}
            self.skipped |= {index: SkippedRow(**values) for index, values in part["skipped"]}
            self.audio_seconds += part["audio_seconds"]
        self.seconds += record["seconds"]


@dataclass(frozen=True)
class Answerer:
    """Only the first rank has a `journal`."""

    preparer: Preparer
    options: Options
    ranks: Ranks
    journal: Journal | None
    batch_size: int
    seed: int
    augmentations: list[Augmentation]
    every_turn: bool = False

    def waveforms(self, data_set: DataSet, index: int, conversation: Conversation) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, index])
        return [augment(clip.read(data_set.max_seconds), self.augmentations, rng) for clip in conversation.clips]

    def _request(self, data_set: DataSet, index: int, question: Question, from_text: bool) -> Asked:
        conversation, options = question.conversation, dataclasses.replace(self.options, seed=(self.seed, index))
        request = dataclasses.replace(question.request, options=options)
        if not from_text:
            request = dataclasses.replace(request, waveforms=self.waveforms(data_set, index, conversation))
        elif conversation.clips:
            if conversation.transcripts is None:
                raise InputError("The row has no 'text' for the LLM to read.")
            request = dataclasses.replace(request, turns=with_transcripts(request.turns, conversation.transcripts))
        return Asked(request, list(self.preparer.check(request)))

    def _batch(self, data_set: DataSet, indices: list[int], respond: Respond, from_text: bool) -> dict[str, Any]:
        requests, asked, skipped = [], [], []
        wants_answer = (data_set.entry.eval_config or EvalConfig()).metric.lower() == "agreement"
        for index in indices:
            row = data_set.row(index)
            try:
                conversation = read_conversation(row.record, row.entry)
                questions = questions_of(conversation, self.preparer.processor, self.every_turn, wants_answer)
                requests += [self._request(data_set, index, one, from_text) for one in questions]
                asked += [(index, one) for one in questions]
            except InputError as error:
                skipped.append((index, dataclasses.asdict(SkippedRow.of(row, error))))
        answered = []
        for (index, question), request, reply in zip(asked, requests, respond(requests), strict=True):
            answer = Answer(
                question.reference,
                reply.text,
                question.text,
                reply.message,
                question.is_about_calls,
                hot_words=question.conversation.hot_words,
                prompt=reply.prompt or request.pieces[0].prompt.text,
                hint=reply.hint,
            )
            answered.append((index, question.turn, dataclasses.asdict(answer)))
        return {
            "answered": answered,
            "skipped": skipped,
            "audio_seconds": sum(piece.seconds for request in requests for piece in request.pieces),
        }

    def _earlier(self, label: str) -> Answers:
        answers = Answers()
        for record in self.journal.results() if self.journal else []:
            if record["label"] == label:
                answers.add(record)
        return answers

    def answer(
        self, data_set: DataSet, label: str, respond: Respond, from_text: bool = False, first: int = 0
    ) -> Answers:
        """With `from_text`, `respond` gets each transcript in place of its clip. `label` names this work.

        Rows before `first` are left alone.
        """
        ranks, answers = self.ranks, self.ranks.on_first(lambda: self._earlier(label))
        rows = range(first, data_set.size)
        order = sorted(set(rows) - {index for index, _ in answers.answered} - set(answers.skipped))
        if len(order) < len(rows):
            log.info("Continuing %s after %d of %d rows.", label, len(rows) - len(order), len(rows))
        if not data_set.source.is_stream:
            order.sort(key=lambda index: -estimated_seconds(data_set.source.metadata(index)))
        size = self.batch_size * ranks.size
        starts = range(0, len(order), size)
        for start in tracked(starts, f"Answering {label}", len(starts), "batch"):
            began, own = time.perf_counter(), order[start + ranks.rank : start + size : ranks.size]
            parts = ranks.gather(self._batch(data_set, own, respond, from_text))
            record = {"label": label, "parts": parts, "seconds": time.perf_counter() - began}
            answers.add(record)
            if self.journal:
                self.journal.add(record)
        return answers
