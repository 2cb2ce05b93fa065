"""A run at full size on the pretend GPU, which keeps only shapes. It is the first of ranks that are all alike.

    scripts/pretend-gpu .venv/bin/python -m tests.pretend_cuda.rehearsal llama-3.3-70b 8 --config_path RECIPE.yaml ...

The first two arguments are a folder of configs/shapes and the number of GPUs. The others are `train`'s flags.
"""

import contextlib
import gc
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import tokenizers
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests import runs
from tests.pretend_cuda.ledger import LINK_RATE, PRODUCT_RATE, Ledger, counting
from tests.pretend_cuda.library import variable
from tests.recordings import write_rows
from ultravox.benchmark.synthetic_inputs import LIBRISPEECH_DECILES, TOKENS_PER_SECOND
from ultravox.cli.terminal import configure_output
from ultravox.data.mix import row_cost
from ultravox.engine.forward import attention, packed_encoder
from ultravox.engine.loading import loader
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.layer_lists import quantized_linears
from ultravox.model.weights.quantized_layers import is_packed, packed_layer
from ultravox.runtime.hardware import choose_device
from ultravox.runtime.ranks import Ranks
from ultravox.training import run

SHAPES, STEPS = runs.ROOT / "configs/shapes", 200
WORDS = [f"w{number}" for number in range(2000)]
# With the default prompt, 41 tokens come before the clip and 5 after it, as in Llama 3.1's template.
_TEMPLATE = (
    "w1 " * 27 + "{% for m in messages %}<|start|> {{ m.role }} : {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|> assistant : {% endif %}"
)


def _model_flags(folder, llm):
    """The shapes, with a feature extractor and a tokenizer that makes a token of each word."""
    text, audio = (shutil.copytree(SHAPES / name, folder / name) for name in (llm, "whisper-large-v3-turbo"))
    known = {word: index for index, word in enumerate(["?", "<|start|>", "<|end|>", "user", "assistant", ":", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(known, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = {"bos_token": "<|start|>", "eos_token": "<|end|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **specials).save_pretrained(
        text
    )
    transformers.WhisperFeatureExtractor(feature_size=128).save_pretrained(audio)
    return ["--text_model", str(text), "--audio_model", str(audio)]


def _manifest(folder, count, prompt_words, shares_prompt, clips):
    """Silence of LibriSpeech's lengths up to 16 s, with random words."""
    soundfile.write(folder / "silence.wav", np.zeros(17 * 16000, np.int16), 16000)
    draws, rows = np.random.default_rng(0), []
    for index in range(count):
        seconds = np.interp(draws.uniform(0, 9, clips), range(11), LIBRISPEECH_DECILES)
        said = [" ".join(draws.choice(WORDS, round(length * TOKENS_PER_SECOND))) for length in seconds]
        prompt = " ".join(np.random.default_rng(0 if shares_prompt else index).choice(WORDS, prompt_words))
        row = {"audio": "silence.wav", "start": 1, "end": 1 + seconds[0], "text": said[0]}
        if clips > 1:
            files = [f"{round(length)}.wav" for length in seconds]
            for file in {folder / file for file in files}:
                file.exists() or soundfile.write(file, np.zeros(int(file.stem) * 16000, np.int16), 16000)
            row = {"audio": files, "text": said, "response": said[0], "duration": seconds.sum()}
        rows.append(row | ({"prompt": prompt + " <|audio|>" * clips} if prompt or clips > 1 else {}))
    return write_rows(folder / "rows.jsonl", rows)


def flags(folder, llm, gpus, words, rows=400, prompt_words=0, shares_prompt=True, clips=1):
    """For `rehearse` and for `plan`. The recipe's data and models are replaced, and CTC, which needs values, is off."""
    keys = {"train_sets": _manifest(folder, rows, prompt_words, shares_prompt, clips), "val_sets": [], "eval_sets": []}
    keys |= {"output_dir": folder / "run", "cache_dir": folder / "cache", "cache_max_gb": 0, "num_workers": 0}
    keys |= {"num_processes": gpus, "alignment_config": {"steps": 0, "weight": 0}}
    own = [word for key, value in keys.items() for word in (f"--{key}", json.dumps(value, default=str).strip('"'))]
    return [*own, *_model_flags(folder, llm), *map(str, words)]


@dataclass(frozen=True)
class Rehearsal:
    """`step` is the ledger of a step of median size. `peak_bytes` covers loading, and the largest of STEPS too."""

    step: Ledger
    peak_bytes: int
    needed_seconds: float  # of the step's products, leaving out those on padding
    gpus: int
    is_compiled: bool

    @property
    def gathering_seconds(self):
        return self.step.gathered_bytes * (self.gpus - 1) / self.gpus / LINK_RATE

    @property
    def needed_share(self):
        return self.needed_seconds / self.step.seconds.total()

    def __str__(self):
        step, kernels = self.step, self.step.seconds.most_common(12)
        return (
            f"Peak: {self.peak_bytes / 1e9:.1f} GB. Layers are {'' if self.is_compiled else 'not '}compiled.\n"
            f"A step: {step.kernels} kernels, {step.waits.total()} wait(s), "
            f"{step.gathered_bytes / 1e9:.1f} GB gathered.\n"
            f"Modelled: {step.product_seconds:.3f} s in products, {step.other_seconds:.3f} s in other kernels, and "
            f"{self.gathering_seconds:.3f} s of gathering beside them.\n"
            f"Needed products: {self.needed_seconds:.3f} s, or {self.needed_share:.1%} of the kernels' time. "
            f"Gathering over them: {self.gathering_seconds / self.needed_seconds:.2f}.\n"
            + ", ".join(f"{name.removeprefix('aten::')} {1e3 * seconds:.1f} ms" for name, seconds in kernels)
        )


class _AlikeRanks(Ranks):
    def gather(self, value):
        return [value] * self.size


def _without_weights(backbone, dtype, *_, **__):
    with torch.device("meta"):
        model = backbone.build(dtype)
    for name, linear in quantized_linears(model).items() if is_packed(backbone.quantization) else []:
        model.set_submodule(name, packed_layer(linear, backbone.quantization))
    for part in model.modules():
        part._buffers.update(
            {name: torch.empty_like(one, device="cuda") for name, one in part.named_buffers(recurse=False)}
        )
    return model


def _loaded(*given, **options):
    model = _without_weights(*given, **options).to_empty(device="cuda")
    model.tie_weights()
    torch.cuda.reset_peak_memory_stats()  # tied weights were apart until now
    return model


@contextlib.contextmanager
def _only_shapes(gpus):
    """Nothing that is made inside may outlive it, as it has no values."""

    def forget():
        for remembered in (attention._flash_serves, packed_encoder.makes_mels, packed_encoder._analysis):
            remembered.cache_clear()
        torch.compiler.reset()

    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        forget()
        for name, value in (("shapes_only", 1), ("limit", 1 << 50)):
            stack.callback(setattr, variable(name), "value", variable(name).value)
            variable(name).value = value
        stack.enter_context(mock.patch.object(Backbone, "load", _loaded))
        stack.enter_context(mock.patch.object(loader, "load_shards", lambda *given: (_without_weights(*given), {})))
        stack.enter_context(mock.patch.object(loader, "check_forwards", lambda _: None))
        if gpus > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
            stack.callback(dist.destroy_process_group)
        yield _AlikeRanks(torch.device(choose_device("cuda"), 0), 0, gpus, gpus)


def _needed_seconds(root, batch):
    """Worked out from the weights and the real tokens, so that work which the step wastes does not count."""
    model, llm = root.model, root.model.language_model

    def matrices(module):
        return sum(
            one.in_features * one.out_features
            for one in module.modules()
            if isinstance(one, torch.nn.Linear) and not hasattr(one, "base_layer")
        )

    last = matrices(llm.model.layers[-1].mlp)  # it runs only where a token is predicted
    body, total = matrices(llm.model) - last, 0
    for one in batch.passes:
        student, teacher = (
            int(own.segments.lanes.own.chosen.sum()) if own else 0 for own in (one.student, one.teacher)
        )
        frames = int(one.audio.live.segments.lanes.own.chosen.sum()) if one.audio.live else 0
        total += (4 * student + 2 * teacher) * body + 2 * frames * matrices(model.audio_tower)
        total += len(one.targets) * (
            last * (6 if teacher else 4) + matrices(llm.lm_head) * (4 if one.cross_entropy_tokens else 6)
        )
        total += 6 * one.audio.tokens * matrices(model.multi_modal_projector)
    return total / PRODUCT_RATE


class _Done(Exception):
    pass


def _take_steps(_settings, prepared, trainer, maker, steps, _checkpoint):
    root = trainer.saver.root
    optimizer = torch.optim.AdamW([weight for weight in root.parameters() if weight.requires_grad], fused=True)
    mix, ranks = prepared.mix, trainer.ranks.size
    steps = [step for step in steps[:STEPS] if len(mix.draws(step)) == mix.global_batch]
    steps.sort(key=lambda step: sum(row_cost(row.record.values) for row in mix.rows(step, 0, ranks)))
    usual, largest = (maker.batch(mix.rows(step, 0, ranks)) for step in (steps[len(steps) // 2], steps[-1]))
    # A first step compiles, checks its kernels, and makes the optimizer's state.
    trainer.runner.step(root, optimizer, usual)
    with counting() as ledger:
        trainer.runner.step(root, optimizer, usual)
    trainer.runner.step(root, optimizer, largest)
    raise _Done(ledger, torch.cuda.max_memory_allocated(), _needed_seconds(root, usual), root.is_compiled)


def rehearse(words):
    """`words` is from `flags`."""
    settings = runs.settings(words)
    gc.collect()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with _only_shapes(settings.num_processes) as ranks, mock.patch.object(run, "_take_steps", _take_steps):
        try:
            run.train(settings, ranks)
        except _Done as done:
            ledger, peak, needed, is_compiled = done.args
    return Rehearsal(ledger, peak - held, needed, ranks.size, is_compiled)


if __name__ == "__main__":
    configure_output()
    with tempfile.TemporaryDirectory() as scratch:
        print(rehearse(flags(Path(scratch), sys.argv[1], int(sys.argv[2]), sys.argv[3:])))
