"""Draws what follows a training clip: a hint that is at times missing or wrong, and hot words among distractors."""

import bisect
import collections
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ultravox.model.listening.notes import MAX_HOT_WORDS, in_lower_case
from ultravox.training.setup.feature_settings import HintSettings, HotWordSettings

# The rare words are those that are left once this share of the running text is covered.
_COMMON_SHARE = 0.9
_LONGEST_WORD = 30
_NEIGHBOURS = 3
_MOST_SPOKEN_TERMS = 3


def _words(text: str) -> list[str]:
    """As they are written, less the punctuation around them."""
    found = (word.strip(".,;:!?\"'()[]") for word in text.split())
    return [word for word in found if 0 < len(word) <= _LONGEST_WORD]


class WordPool:
    """The words of the training transcripts."""

    def __init__(self, transcripts: Iterable[str]) -> None:
        counts = collections.Counter(word for text in transcripts for word in _words(text))
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        covered = np.cumsum([counts[word] for word in ranked])
        # Words that are as frequent as each other are rare, or common, together.
        limit = counts[ranked[np.searchsorted(covered, _COMMON_SHARE * covered[-1])]] if ranked else 0
        self.common = {word for word in ranked if counts[word] > limit}
        self.rare = [word for word in ranked if counts[word] <= limit]
        plain = {in_lower_case(word) for word in ranked} - {""}
        self._by_start, self._by_end = sorted(plain), sorted(word[::-1] for word in plain)

    def like(self, word: str, rng: np.random.Generator) -> str:
        """A word that begins or ends much as this one does, as a misheard word would."""
        if not self._by_start:
            return word
        words, way = (self._by_start, 1) if rng.random() < 0.5 else (self._by_end, -1)
        place = bisect.bisect(words, word.lower()[::way]) + int(rng.integers(-_NEIGHBOURS - 1, _NEIGHBOURS))
        return words[place % len(words)][::way]


@dataclass(frozen=True)
class NoteDrawer:
    hints: HintSettings
    hot_words: HotWordSettings
    pool: WordPool

    def hint(self, hint: str | None, rng: np.random.Generator, has_words: bool = True) -> str | None:
        fate = rng.random()
        if hint is None or fate < self.hints.drop_share:
            return None
        if fate < self.hints.drop_share + self.hints.corrupt_share:
            hint = self._corrupted(hint, rng)
        # Muted speech would teach the LLM to guess its reply.
        return None if has_words and self.hints.mute_if_empty and not hint else hint

    def _corrupted(self, hint: str, rng: np.random.Generator) -> str:
        words = []
        for word in hint.split():
            slip = rng.random() / self.hints.corrupt_word_share
            if slip >= 1:
                words.append(word)
            elif slip < 0.7:
                words.append(self.pool.like(word, rng))
            elif slip < 0.85:
                words += [word, self.pool.like(word, rng)]
        return " ".join(words)

    def terms(self, transcripts: list[str], rng: np.random.Generator) -> list[str]:
        if rng.random() >= self.hot_words.share:
            return []
        spoken = [word for text in transcripts for word in _words(text) if word not in self.pool.common]
        rare, others = self.pool.rare, int(rng.integers(self.hot_words.distractors + 1))
        terms = [spoken[place] for place in rng.permutation(len(spoken))[: rng.integers(_MOST_SPOKEN_TERMS + 1)]]
        terms += [rare[place] for place in rng.choice(len(rare), min(others, len(rare)), replace=False)]
        terms = list(dict.fromkeys(terms))[:MAX_HOT_WORDS]
        return [terms[place] for place in rng.permutation(len(terms))]
