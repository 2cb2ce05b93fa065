"""How every command talks to the terminal: one log, and one message for a user's mistake."""

import contextlib
import gc
import io
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ultravox.model.input_errors import InputError
from ultravox.runtime.stopping import STOPPED_STATUS, Stopped

# Set by our launcher: where a rank leaves its error, so that the user reads one message and not one per rank.
ERROR_FILE_VARIABLE = "ULTRAVOX_ERROR_FILE"
USER_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130

Command = Callable[[Sequence[str]], int | None]


class RankFailed(RuntimeError):
    """One of the ranks that we started crashed or was killed."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def configure_output() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not (is_first_rank() and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # transformers imports torchao whenever it is installed, and it then warns of kernels that nothing here uses.
    for name in ("torchao", "torch.utils._pytree", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).setLevel(logging.ERROR)
    log = logging.getLogger("ultravox")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    log.propagate = False


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """Importing torch and transformers makes many lasting objects, which the collector would keep scanning."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _report(message: str) -> None:
    if file := os.environ.get(ERROR_FILE_VARIABLE):
        Path(file).write_text(message, encoding="utf-8")
    else:
        print(message, file=sys.stderr)


def run_command(command: Command, argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    configure_output()
    try:
        return command(sys.argv[1:] if argv is None else argv) or 0
    except InputError as error:
        _report(f"error: {error}")
        return USER_ERROR_STATUS
    except RankFailed as error:
        _report(str(error))
        return error.status
    except Stopped:
        return STOPPED_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    except Exception:
        _report(traceback.format_exc())
        return 1
