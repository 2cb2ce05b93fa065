"""The wording of all that is not a plain order: ours for the language, if we have it, and the user's `wording`."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from ultravox.cli.typed_values import suggestion
from ultravox.model.input_errors import InputError
from ultravox.preparing.templates.blocks import Block
from ultravox.preparing.templates.files import Content, as_items, as_mapping, as_text, merged, read_file
from ultravox.preparing.templates.grammar import Part, choice, gap

# Each section of templates, with the gaps that they may have.
SECTIONS = {
    "talk": (),
    "near_miss": ("order", "done", "doing", "rest", "most", "last", "value"),
    "aside": ("order",),
    "two": ("first", "second"),
    "both": ("first", "second"),
    "follow_up": ("value",),
    "correction": ("value",),
    "modifiers": (),
    "nouns": (),
}
_OTHER_KEYS = ("verbs", "expansion_rules", "lists")


@functools.cache
def _our_wording(language: str) -> Content:
    base = language.lower().replace("_", "-").partition("-")[0]
    return next(
        (read_file(file) for file in Path(__file__).parent.glob("*.yaml") if file.stem == f"wording_{base}"), {}
    )


class Wording:
    """`verbs` gives an order's first word as in "I turned" and "I am turning"."""

    def __init__(
        self, content: Content, noting_problems: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self.language = str(content["language"])
        self.sections: dict[str, list[Part]] = {name: [] for name in SECTIONS}
        self.verbs: dict[str, list[str]] = {}
        with noting_problems():
            given = merged(_our_wording(self.language), as_mapping(content.get("wording"), "`wording`"), "`wording`")
            if unknown := given.keys() - {*SECTIONS, *_OTHER_KEYS}:
                known = [*SECTIONS, *_OTHER_KEYS]
                raise InputError(f"`wording` has the unknown key '{min(unknown)}'. {suggestion(min(unknown), known)}")
            for verb, forms in as_mapping(given.get("verbs"), "`verbs` of `wording`").items():
                self.verbs[verb] = [as_text(form, f"A form of the verb '{verb}'") for form in as_items(forms)]
                if len(self.verbs[verb]) < 2:
                    raise InputError(f"The verb '{verb}' of `wording` needs two forms, as in [turned, turning].")
            for name, gaps in SECTIONS.items():
                filled = {key: gap(key) for key in gaps} | {"noun": gap("noun")}
                block = Block({"language": self.language}, given, "`wording`", filled)
                for text in as_items(given.get(name)):
                    with noting_problems():
                        part = block.template(text, f"The template {text!r:.80} of wording.{name}")
                        if part.lacks:
                            raise InputError(f"The template {text!r:.80} of wording.{name} fails: {part.lacks}.")
                        self.sections[name].append(part)

    @property
    def any_words(self) -> Part | None:
        return choice(self.sections["nouns"]) if self.sections["nouns"] else None
