"""Reads the intents that become tools, and those that are left out, and reports every problem at once."""

import collections
import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ultravox.cli.typed_values import suggestion
from ultravox.model.input_errors import InputError
from ultravox.preparing.templates.blocks import Block, hassil
from ultravox.preparing.templates.files import Content, TemplateFiles, as_items, as_json, as_mapping, as_text
from ultravox.preparing.templates.grammar import Intent, Part, Template
from ultravox.preparing.templates.wording import Wording

log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 30


class Household:
    """`chosen` are the intents that become tools. What is said for the `others` must get no call."""

    def __init__(self, paths: Sequence[str], language: str | None, names: Sequence[str]) -> None:
        files = TemplateFiles(paths, language)
        self._content, self._problems = files.content, files.problems
        self._lacks, self._for_hassil = collections.Counter[str](), collections.defaultdict[str, list[Content]](list)
        given: Content = {}
        with self._noting_problems():
            skipped = as_items(self._content.get("skip_words"))
            self.skip_words = [as_text(word, "Each of skip_words") for word in skipped]
        with self._noting_problems():
            given = as_mapping(self._content.get("intents"), "`intents`")
            if not (given or self._problems):
                raise InputError(f"There are no `intents` in {', '.join(paths)}.")
        self.wording = Wording(self._content, self._noting_problems)
        unknown = [name for name in names if given and name not in given]
        self._problems += [f"There is no intent '{name}'. {suggestion(name, given)}" for name in unknown]
        read = [self._intent(name, given[name]) for name in dict.fromkeys(names or given) if name in given]
        self.chosen = [intent for intent in read if intent.templates]
        self._report([intent.name for intent in read if not intent.templates], were_named=bool(names))
        # These only add to the rows with no call, so a fault in one need stop nothing.
        left_out = (self._intent(name, given[name], is_tool=False) for name in given if names and name not in names)
        self.others = [intent for intent in left_out if intent.templates]
        if self._problems:
            log.info("Passed over %d fault(s) outside --intents, such as: %s", len(self._problems), self._problems[0])

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._problems.append(str(error))
        except RecursionError:
            self._problems.append("The templates are nested too deeply to read.")

    def _report(self, empty: list[str], were_named: bool) -> None:
        reasons = "; ".join(f"{count} as {reason}" for reason, count in self._lacks.most_common())
        if empty and (were_named or not self.chosen) and not self._problems:
            self._problems.append(f"No sentence of {', '.join(empty)} can be filled. Those left out: {reasons}.")
        problems = list(dict.fromkeys(self._problems))
        if len(problems) == 1:
            raise InputError(problems[0])
        if problems:
            more = [f"And {len(problems) - _PROBLEMS_SHOWN} more."] if problems[_PROBLEMS_SHOWN:] else []
            listed = "".join(f"\n- {problem}" for problem in (*problems[:_PROBLEMS_SHOWN], *more))
            raise InputError(f"The templates have {len(problems)} problems:{listed}")
        if left_out := self._lacks.total():
            total = left_out + sum(len(intent.templates) for intent in self.chosen)
            log.info("Left out %d of %d sentence templates, which cannot be filled: %s.", left_out, total, reasons)
        if empty:
            log.warning("%s get(s) no tool, as none of the sentences can be filled.", ", ".join(empty))

    def _intent(self, name: str, given: Any, is_tool: bool = True) -> Intent:
        intent = Intent(name, None, [])
        with self._noting_problems():
            entry = as_mapping(given, f"The intent '{name}'")
            if not (data := as_items(entry.get("data"))):
                raise InputError(f"The intent '{name}' needs `data`: a list whose entries have `sentences`.")
            if entry.get("description"):
                intent.description = as_text(entry["description"], f"The description of '{name}'")
            for block in data:
                with self._noting_problems():
                    intent.templates += self._templates(name, block, is_tool)
        return intent

    def _templates(self, intent: str, given: Any, is_tool: bool) -> list[Template]:
        place = f"the intent '{intent}'"
        entry = as_mapping(given, f"Each entry of `data` in {place}")
        block = Block(self._content, entry, place, any_words=None if is_tool else self.wording.any_words)
        slots = as_mapping(entry.get("slots"), f"`slots` of {place}")
        fixed = {name: as_json(value, f"The slot '{name}'") for name, value in slots.items() if value is not None}
        if entry.get("inferred_domain"):
            fixed.setdefault("domain", as_text(entry["inferred_domain"], f"inferred_domain of {place}"))
        if not (sentences := as_items(entry.get("sentences"))):
            raise InputError(f"An entry of `data` in {place} has no `sentences`.")
        parts: dict[str, tuple[str, Part]] = {}
        for sentence in sentences:
            with self._noting_problems():
                at = f"The sentence {sentence!r:.80} of {place}"
                parts[str(sentence)] = at, block.template(sentence, at)
        usable = {text: Template(at, part, fixed) for text, (at, part) in parts.items() if not part.lacks}
        if is_tool:
            self._lacks.update(part.lacks for _, part in parts.values() if part.lacks)
            self._for_hassil[intent].append({"sentences": list(usable), **block.used})
        return list(usable.values())

    @functools.cached_property
    def _matcher(self) -> Any:
        intents = {name: {"data": data} for name, data in self._for_hassil.items()}
        content = {key: self._content[key] for key in ("language", "settings") if self._content.get(key)}
        return hassil.Intents.from_dict(content | {"intents": intents, "skip_words": self.skip_words})

    def is_order(self, text: str) -> bool:
        """Whether a template of a tool matches the text. A wildcard matches only its examples."""
        return hassil.recognize(text, self._matcher) is not None
