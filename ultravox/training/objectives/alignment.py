"""The CTC loss between the projector's outputs and the LLM's own input embeddings."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ultravox.data.conversations import read_conversation
from ultravox.data.data_set import DataSet
from ultravox.engine.kernels.fixed_shapes import in_fixed_size
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.input_errors import InputError
from ultravox.model.steering.ctc_scores import COSINE_SCALE, TokenDirections, blank_token, spoken_tokens

_VOCABULARY_ROWS = 20_000
# A stream's rows come with their audio.
_STREAM_VOCABULARY_ROWS = 2_000


@dataclass(frozen=True)
class ClipTarget:
    """A clip's tokens among the projector's outputs, and its transcript as places in the Vocabulary."""

    start: int
    length: int
    labels: np.ndarray

    @property
    def fits(self) -> bool:
        """CTC needs an output for each label, and a blank between two that are the same."""
        return len(self.labels) + int((self.labels[1:] == self.labels[:-1]).sum()) <= self.length


@dataclass(frozen=True)
class CtcTargets:
    """The targets of a pass, as the indices that the loss takes."""

    present: torch.Tensor  # the blank and the labels that occur, as places in the Vocabulary
    labels: torch.Tensor  # all clips' labels in turn, as places in `present`
    lattice: torch.Tensor  # (longest clip, clips): each output's place; past a clip's end, any
    rows: torch.Tensor  # all clips' outputs in turn
    shares: torch.Tensor  # for each of those, its clip's labels per output
    lengths: list[int]
    counts: list[int]

    @classmethod
    def of(cls, targets: list[ClipTarget]) -> "CtcTargets":
        present, labels = np.unique(np.concatenate([[0], *(target.labels for target in targets)]), return_inverse=True)
        lengths, counts = [target.length for target in targets], [len(target.labels) for target in targets]
        spans = [target.start + np.arange(target.length) for target in targets]
        lattice = np.stack([np.resize(span, max(lengths)) for span in spans], 1)
        shares = np.repeat(np.divide(counts, lengths), lengths).astype(np.float32)
        arrays = (present, labels[1:], lattice, np.concatenate(spans), shares)
        return cls(*map(torch.from_numpy, arrays), lengths, counts)  # type: ignore[call-arg,arg-type]


def sampled_transcripts(sets: list[DataSet]) -> list[str]:
    found = []
    for data_set in sets:
        for row in data_set.sample(_STREAM_VOCABULARY_ROWS if data_set.source.is_stream else _VOCABULARY_ROWS):
            with contextlib.suppress(InputError):  # the step that meets this row reports it
                found += read_conversation(row.record, row.entry).transcripts or []
    return found


class Vocabulary:
    """The tokens of the training transcripts, after the space, which is the blank."""

    def __init__(self, chat: ChatText, sets: list[DataSet]) -> None:
        self.chat = chat
        found = {token for text in sampled_transcripts(sets) for token in spoken_tokens(chat, text)}
        blank = blank_token(chat)
        self.ids = [blank, *sorted(found - {blank})]
        self._places = {token: place for place, token in enumerate(self.ids) if place}

    def labels(self, text: str) -> np.ndarray:
        """A token that the sampled rows lack is left out."""
        spoken = spoken_tokens(self.chat, text)
        return np.array([self._places[token] for token in spoken if token in self._places], np.int64)


class Aligner:
    def __init__(self, embed: Callable[[torch.Tensor], torch.Tensor], table_size: int, vocabulary: Vocabulary) -> None:
        tokens, embeddings = TokenDirections(embed, table_size), embed(torch.tensor(vocabulary.ids))
        self.mean, self.radius = tokens.mean, (embeddings - tokens.mean).norm(dim=1).mean()
        self.directions = tokens.of(embeddings).to(embeddings.dtype)

    def loss(self, heard: torch.Tensor, targets: CtcTargets) -> torch.Tensor:
        """The sum over the targets' labels. A penalty holds outputs as far from the mean as real tokens are."""
        offsets = heard.float() - self.mean
        distances = offsets.norm(dim=1).clamp(min=1e-6)
        (scaled,) = in_fixed_size((offsets * (COSINE_SCALE / distances)[:, None]).to(self.directions.dtype))
        scores = (scaled @ self.directions.T)[: len(heard)].float()
        # CTC runs over just the labels present, and the probability of all the others is charged apart.
        own = scores.index_select(1, targets.present)
        elsewhere, strays = scores.logsumexp(1) - own.logsumexp(1), (distances / self.radius - 1) ** 2
        lattice = own.log_softmax(1).index_select(0, targets.lattice.flatten()).unflatten(0, targets.lattice.shape)
        lattice = lattice.cpu() if lattice.is_mps else lattice  # which has no CTC kernel
        labels = targets.labels.to(lattice.device)
        paths = F.ctc_loss(lattice, labels, targets.lengths, targets.counts, reduction="sum")  # type: ignore[arg-type]
        return paths.to(scores.device) + (elsewhere[targets.rows] + targets.shares * strays[targets.rows]).sum()
