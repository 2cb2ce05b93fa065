"""Decodes every row of some sets, and reports what a run would meet."""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ultravox.data.checksums import clips_checksum
from ultravox.data.data_set import DataSet, Row, SkippedRow
from ultravox.data.opening import cache_folder_of, open_sets
from ultravox.data.survey import Survey, check_surveys, survey
from ultravox.engine.forward.audio_packing import AudioPacker
from ultravox.model.audio.audio_files import open_track
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import write_jsonl
from ultravox.preparing.settings import CheckSettings
from ultravox.runtime.journal import journal
from ultravox.runtime.progress import tracked
from ultravox.training.batching.batches import Collator
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.setup.demo import DEMO_SETTINGS
from ultravox.training.setup.model_setup import set_up_model, set_up_processor

log = logging.getLogger(__name__)

_BATCH_ROWS = 64
# Fast speech is about 6 tokens a second in English, and about 20 in scripts that tokenizers split finely.
_SUSPECT_TIMES_MEDIAN = 3
_SUSPECTS_SHOWN = 5

Facts = dict[str, Any]


def _examine(row: Row, maker: ExampleMaker) -> Facts:
    try:
        conversation, chat, _ = maker.text_of(row)
        waveforms, rates = [clip.read(row.max_seconds) for clip in conversation.clips], []
        for clip in conversation.clips:
            with open_track(clip.file, clip.track) as stream:
                rates.append(stream.rate)
        config = maker.processor.config
        for samples in waveforms:
            config.encoder.check_length(samples)
        tokens = (math.ceil(config.estimated_tokens(len(samples) / SAMPLE_RATE)) for samples in waveforms)
        maker.check_length(chat.with_clips([[AUDIO_ID] * count for count in tokens]))
    except InputError as error:
        return {"skipped": dataclasses.asdict(SkippedRow.of(row, error))}
    return {
        "place": f"{row.record.file}, line {row.record.line}",
        "seconds": [len(samples) / SAMPLE_RATE for samples in waveforms],
        "rates": rates,
        # Of the samples, so that a copy in another container or manifest is still found.
        "sounds": [hashlib.sha256(samples.tobytes()).hexdigest()[:20] for samples in waveforms],
        "tokens": sum(map(len, chat.transcripts or [])),
    }


def _spread(values: list[float]) -> str:
    return "least {:.1f}, median {:.1f}, 95% under {:.1f}, most {:.1f}".format(*np.percentile(values, [0, 50, 95, 100]))


def _describe(found: Survey, facts: list[Facts]) -> list[str]:
    name = found.data_set.entry.name
    usable = [row for row in facts if "skipped" not in row]
    lengths = [seconds for row in usable for seconds in row["seconds"]]
    lines = [f"{name}: {len(usable)} of {len(facts)} rows usable, {sum(lengths) / 3600:.3f} hours"]
    lines += [f"  {line}" for line in found.lines()]
    if lengths:
        rates = collections.Counter(rate for row in usable for rate in row["rates"])
        lines.append(f"  Clip seconds: {_spread(lengths)}")
        lines.append("  Sample rates: " + ", ".join(f"{rate} Hz x {count}" for rate, count in rates.most_common()))
    if speeds := {row["place"]: row["tokens"] / sum(row["seconds"]) for row in usable if row["tokens"]}:
        lines.append(f"  Text tokens per second: {_spread(list(speeds.values()))}")
        limit = _SUSPECT_TIMES_MEDIAN * np.median(list(speeds.values()))
        suspects = sorted((place for place in speeds if speeds[place] > limit), key=speeds.__getitem__, reverse=True)
        lines += [f"  Much text for its audio ({speeds[at]:.0f} tokens/s): {at}" for at in suspects[:_SUSPECTS_SHOWN]]
    return lines + [f"  Unusable: {SkippedRow(**row['skipped'])}" for row in facts if "skipped" in row]


def _overlaps(facts: list[list[Facts]]) -> list[str]:
    first_seen: dict[str, tuple[int, str]] = {}
    lines = []
    for number, rows in enumerate(facts):
        for row in rows:
            for sound in row.get("sounds", []):
                earlier, place = first_seen.setdefault(sound, (number, row["place"]))
                if earlier != number:
                    lines.append(f"  {row['place']} is also {place}")
    return [f"{len(lines)} clip(s) occur in more than one set.", *lines] if len(facts) > 1 else []


def _as_the_model_sees(data_set: DataSet, index: int, maker: ExampleMaker) -> str:
    row, parts = maker.example(data_set.row(index)).student, []
    kinds = np.where(row.ids == AUDIO_ID, 2, row.marks > 0)
    for kind, run in itertools.groupby(zip(kinds, row.ids.tolist(), strict=True), lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = f"<{len(ids)} audio tokens>" if kind == 2 else maker.processor.tokenizer.decode(ids)
        parts.append(f"[[{text}]]" if kind == 1 else text)
    return "".join(parts)


def run(settings: CheckSettings) -> list[dict[str, Any]]:
    output = Path(settings.output).expanduser() if settings.output else None
    if output and output.exists():
        raise InputError(f"{settings.output} already exists, and is never overwritten. Choose another --output.")
    if not (settings.text_model or settings.model_load_dir):
        settings.text_model = DEMO_SETTINGS["text_model"]
        log.info("No text_model is given, so tokens are those of %s.", settings.text_model)
    if not (settings.audio_model or settings.model_load_dir):
        settings.audio_model = DEMO_SETTINGS["audio_model"]
    if settings.input:
        settings.train_sets, settings.val_sets, settings.eval_sets = settings.input, [], []
    if not (settings.train_sets or settings.val_sets or settings.eval_sets):
        raise InputError("Give --input, or a --config_path that names sets.")
    settings.do_train = False
    settings.check()
    uses = (
        (settings.train_sets, settings.train_dataset_args, "train"),
        (settings.val_sets, settings.val_dataset_args, "validation"),
        (settings.eval_sets, settings.eval_dataset_args, "test"),
    )
    loss = settings.loss_config.loss_function
    sets = [
        s
        for names, args, use in uses
        for s in open_sets(names, settings.data_sets, args, use, loss, settings.cache_dir)
    ]
    setup = set_up_model(settings, torch.float32)
    packer = AudioPacker(setup.config.encoder, setup.config.stack_factor, silent_frames=setup.config.silent_frames)
    maker = ExampleMaker(*set_up_processor(settings, setup), Collator(False, packer))
    identity = [
        _BATCH_ROWS,
        dataclasses.asdict(settings),
        [(one.source.fingerprint, clips_checksum(one)) for one in sets],
    ]
    name = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()
    places = [(data_set, index) for data_set in sets for index in range(data_set.size)]

    def examine(batch: range) -> list[Facts]:
        return [_examine(data_set.row(index), maker) for data_set, index in places[batch.start : batch.stop]]

    with journal(cache_folder_of(settings.cache_dir) / "checks" / name, name) as opened:
        opened.work_through(len(places), _BATCH_ROWS, lambda batches: map(examine, batches), "Checking")
        in_order = list(itertools.chain.from_iterable(opened.results()))
    pending = iter(in_order)
    facts = [list(itertools.islice(pending, data_set.size)) for data_set in sets]
    # A stream is sampled, as all its rows would have to be fetched again.
    whole = (tracked(one.spread(one.size), f"Surveying {one.entry.name}", one.size, "row") for one in sets)
    surveys = [survey(one, None if one.source.is_stream else rows) for one, rows in zip(sets, whole, strict=True)]
    lines = [line for found, rows in zip(surveys, facts, strict=True) for line in _describe(found, rows)]
    lines += _overlaps(facts)
    shown = next((number for number, row in enumerate(in_order) if "skipped" not in row), None)
    if shown is not None:
        lines.append(f"\n{in_order[shown]['place']}, as the model sees it, with the tokens under loss in [[ ]]:")
        lines.append(_as_the_model_sees(*places[shown], maker))
    print("\n".join(lines))
    skipped = [row["skipped"] for row in in_order if "skipped" in row]
    if output:
        write_jsonl(output, skipped)
    check_surveys(surveys[: len(settings.train_sets)], surveys[len(settings.train_sets) :])
    if shown is None:
        raise InputError("No row can be used.")
    return skipped
