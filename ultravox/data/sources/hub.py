"""Asks the Hub which shards a data set has, and waits when the Hub limits the rate of requests."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ultravox.model.input_errors import InputError, first_line

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_TOO_MANY_REQUESTS = 429
_MOST_WAITS = 6
# The Hub counts requests over five minutes.
_USUAL_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 60, 600


class RateLimited(InputError):
    """The Hub went on refusing, though we waited as it asked."""


def _response_behind(error: BaseException) -> Any:
    """`datasets` and the Hub's client both raise errors of their own in place of a failed request's."""
    chain = [error]
    for link in chain:
        if (response := getattr(link, "response", None)) is not None and hasattr(response, "status_code"):
            return response
        chain += [earlier for earlier in (link.__cause__, link.__context__) if earlier and earlier not in chain]
    return None


def _seconds_to_wait(headers: Any) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers

    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    return int(asked) if (asked := headers.get("Retry-After", "").strip()).isdecimal() else _USUAL_WAIT_SECONDS


def within_rate_limit(ask: Callable[[], Result], name: str) -> Result:
    waits = 0
    while True:
        try:
            return ask()
        except Exception as error:
            if (response := _response_behind(error)) is None or response.status_code != _TOO_MANY_REQUESTS:
                raise
            waits, seconds = waits + 1, _seconds_to_wait(response.headers)
            if waits > _MOST_WAITS or seconds > _LONGEST_WAIT_SECONDS:
                raise RateLimited(
                    f"The Hub keeps refusing requests for {name} as too many (429). Run the command again later "
                    "(train with --resume). `hf auth login` raises the limit."
                ) from error
        log.info("The Hub limits the rate of requests. Waiting %d s, to ask again for %s.", seconds, name)
        time.sleep(seconds)


def repository_splits(path: str, subset: str | None) -> dict[str, list[str]]:
    """The files of each split of a Hub data set, or of a local folder laid out like one."""
    import datasets

    try:
        builder = within_rate_limit(lambda: datasets.load_dataset_builder(path, subset), path)
    except RateLimited:
        raise
    except Exception as error:  # `datasets` passes on the errors of the Hub client, of its HTTP library and its own
        if (response := _response_behind(error)) is not None and response.status_code >= 500:
            raise InputError(f"The Hub failed with status {response.status_code} for '{path}'. Try again.") from error
        raise InputError(
            f"'{path}' is not a file, a set in data_sets or the catalog, or a Hub data set that can be reached. "
            f"Check the name; for a gated or private set, run `hf auth login`. ({first_line(error)})"
        ) from error
    return {str(name): [str(file) for file in files] for name, files in (builder.config.data_files or {}).items()}


def shards_of(path: str, by_split: dict[str, list[str]], splits: list[str]) -> list[str]:
    for split in splits:
        if split not in by_split:
            raise InputError(f"'{path}' has no split '{split}'. Its splits are: {', '.join(by_split)}.")
    files = [file for split in splits for file in by_split[split]]
    if others := [file for file in files if not file.lower().endswith((".parquet", ".tar", ".tar.gz", ".tgz"))]:
        raise InputError(
            f"Only Parquet and WebDataset shards are streamed, and '{path}' holds {Path(others[0]).name}. "
            f"Fetch it with `hf download --repo-type dataset`, and name its manifest."
        )
    return files
