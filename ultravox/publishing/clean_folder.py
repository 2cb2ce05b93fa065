"""Writes a model as a folder to hand on: LoRA merged, with no optimizer state and no local path."""

from pathlib import Path
from typing import Any

import torch
import yaml

from ultravox.model.backbones import backbones_of
from ultravox.model.input_errors import InputError
from ultravox.model.lora_adapters import is_adapter, plain_name
from ultravox.model.ultravox_config import UltravoxConfig
from ultravox.model.ultravox_model import UltravoxModel
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, explained_write_errors, remove

_CARD = """---
{header}---

# A speech model with the Ultravox architecture

It answers audio with text. The encoder is {audio}, and the LLM is {text}. Their licences apply.

```python
import transformers

pipe = transformers.pipeline(model="PATH_OR_HUB_ID", trust_remote_code=True)
print(pipe({{"audio": "speech.wav"}}, max_new_tokens=100))
```

It needs torch and transformers, with av to read audio files and soxr to resample.
"""


def merge_adapters(model: UltravoxModel) -> None:
    """Fold each adapter into its layer, whose weight the model then stores."""
    uses = [weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False)]
    layers: list[tuple[str, Any]] = [pair for pair in model.named_modules() if hasattr(pair[1], "lora_A")]
    for name, layer in layers:
        if uses.count(layer.get_base_layer().weight.data_ptr()) > 1:
            raise InputError(f"The adapter on {name} cannot be merged, as its weight is tied. Hand on the run folder.")
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())
        model.brought_names.add(plain_name(f"{name}.weight"))
    model.brought_names = {name for name in model.brought_names if not is_adapter(name)}
    model.config.audio_model_lora_config = model.config.text_model_lora_config = None


def _embed_local_backbones(config: UltravoxConfig) -> None:
    """Nobody else has a folder on this machine, so such a backbone's weights go into the export."""
    for backbone in backbones_of(config):
        if backbone.source and Path(backbone.source).is_dir():
            setattr(config, f"{backbone.role}_id", None)
            setattr(config, f"{backbone.role}_revision", None)


def _card(config: UltravoxConfig) -> str:
    audio, text = backbones_of(config)
    header = {"library_name": "transformers", "pipeline_tag": "audio-text-to-text"}
    bases = {"base_model": ids} if (ids := [one.source for one in (audio, text) if one.source]) else {}
    audio_name, text_name = (one.source or f"a {one.config.model_type} model stored here" for one in (audio, text))
    return _CARD.format(header=yaml.safe_dump(header | bases), audio=audio_name, text=text_name)


def export(source: str, folder: Path) -> None:
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise InputError(f"{folder} is not empty, and is never overwritten. Choose another output_dir.")
    processor = UltravoxProcessor.from_pretrained(source)
    # In fp32, so that merging does not round small updates away before the one rounding at load.
    model = UltravoxModel.from_pretrained(source, dtype=torch.float32)
    model.compute_dtype = processor.config.dtype or torch.float32
    merge_adapters(model)
    _embed_local_backbones(model.config)
    partial = folder.with_name(folder.name + PARTIAL_SUFFIX)
    remove(partial)
    with explained_write_errors(partial):
        model.save_pretrained(partial)
        processor.save_pretrained(partial)
        (partial / "README.md").write_text(_card(model.config), encoding="utf-8")
        partial.replace(folder)
