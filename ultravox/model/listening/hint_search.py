"""Searches Whisper's decoder for one chunk's transcript: the greedy one and, with more beams, its close rivals.

A plain beam search favours a transcript that stops early or skips a phrase, as that has fewer words to be unsure of.
So the greedy one is always kept, and sets the length of the others.
"""

import math
from dataclasses import dataclass

from ultravox.model.steering.loop_guard import looping

# A loop is this many copies of a stretch that cover this many tokens. A batch waits for its last row, so it is few.
_LOOP_COPIES, _LOOP_TOKENS = 3, 24
# How many tokens a rival may have beyond the greedy transcript's.
_SPARE_TOKENS = 3


@dataclass(frozen=True)
class Written:
    """A loop's `log_chance` is minus infinity."""

    tokens: list[int]
    log_chance: float


class Search:
    """`room` is the most tokens that a transcript may have. Until the greedy one ends, it is the first of `running`."""

    def __init__(self, beams: int, room: int, end: int) -> None:
        self.beams, self.room, self.end = beams, room, end
        self.running, self.rivals = [Written([], 0.0)], list[Written]()
        self.greedy: Written | None = None

    def _follow_greedy(self, token: int, chance: float) -> list[tuple[int, Written]]:
        earlier = self.running[0]
        if token == self.end:
            self.greedy = Written(earlier.tokens, earlier.log_chance + chance)
            self.room = min(self.room, len(earlier.tokens) + _SPARE_TOKENS + 1)
            return []
        own = Written([*earlier.tokens, token], earlier.log_chance + chance)
        is_full = len(own.tokens) >= self.room
        # A transcript that never ended is no right one, so two copies are taken for its loop.
        if repeats := looping(own.tokens, _LOOP_COPIES, _LOOP_TOKENS) or (is_full and looping(own.tokens, 2, 4)):
            self.greedy, self.room = Written(own.tokens[:-repeats], -math.inf), 0
        elif is_full:
            self.greedy = own
        return [] if self.greedy else [(0, own)]

    def advance(self, tokens: list[list[int]], chances: list[list[float]]) -> list[int]:
        """Takes the likeliest next tokens of each of `running`, best first. Returns the parent of each new one."""
        has_greedy, options = self.greedy is None, []
        kept = self._follow_greedy(tokens[0][0], chances[0][0]) if has_greedy else []
        for place, earlier in enumerate(self.running):
            is_greedy = has_greedy and place == 0
            if tokens[place][0] != self.end:
                own = list(zip(tokens[place], chances[place], strict=True))[is_greedy:]
                options += [(earlier.log_chance + chance, place, token) for token, chance in own if token != self.end]
            elif not is_greedy:
                self.rivals.append(Written(earlier.tokens, earlier.log_chance + chances[place][0]))
        if len(self.running[0].tokens) + 1 < self.room:
            best = sorted(options, reverse=True)[: self.beams - len(kept)]
            kept += [(place, Written([*self.running[place].tokens, token], total)) for total, place, token in best]
        self.running = [written for _, written in kept]
        return [place for place, _ in kept]
