"""Answer audio or text, streaming the reply to stdout."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import run_command
from ultravox.cli.value_checks import at_least
from ultravox.model.input_errors import InputError


@dataclass
class InferSettings:
    """What to ask, and how to answer."""

    model: str = ""
    """A run folder, a checkpoint folder or a Hub id."""
    audio: list[str] = field(default_factory=list)
    """The clips of one turn, in any common format."""
    prompt: str | None = None
    """The user's turn, with <|audio|> where each clip goes. Unset: asks for a transcript."""
    system_prompt: str | None = None
    """A system message to put first."""
    max_new_tokens: int = 256
    """The longest reply."""
    temperature: float = 0.0
    """Sampling temperature. 0 is greedy."""
    data_type: str = "auto"
    """auto, bfloat16, float16 or float32."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(InferSettings, argv, "ultravox infer", __doc__)
    if not settings.model or not (settings.audio or settings.prompt):
        raise InputError("Give --model, and --audio or --prompt.")
    at_least(1, settings, "max_new_tokens")
    at_least(0, settings, "temperature")

    from transformers import TextStreamer

    from ultravox.inference.responder import Request, Responder
    from ultravox.model.ultravox_pipeline import read_request

    system = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    request = Request(*read_request({"audio": settings.audio, "prompt": settings.prompt, "turns": system}))
    responder = Responder.load(settings.model, settings.device, settings.data_type)
    streamer = TextStreamer(responder.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    responder([request], max_new_tokens=settings.max_new_tokens, temperature=settings.temperature, streamer=streamer)


if __name__ == "__main__":
    sys.exit(run_command(main))
