import gc
import logging
import os
import tempfile
from pathlib import Path

import pytest

# Tests run side by side, and tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
_SCRATCH = tempfile.TemporaryDirectory(prefix="ultravox-tests-")
for _name in ("HF_DATASETS_CACHE", "HF_MODULES_CACHE"):
    os.environ[_name] = f"{_SCRATCH.name}/{_name}"
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{_SCRATCH.name}/compiled")  # pytest's workers share it
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session", autouse=True)
def scratch_folders(tmp_path_factory):
    os.environ["ULTRAVOX_TINY_MODELS"] = str(tmp_path_factory.mktemp("backbones"))
    gc.freeze()  # the Trainer collects garbage at every start, which is slow over all that the tests import


@pytest.fixture(scope="session")
def shared():
    """Real speech and reference checkpoints, which are not part of the repository."""
    if not os.environ.get("ULTRAVOX_TEST_DATA"):
        pytest.skip("ULTRAVOX_TEST_DATA is not set")
    return Path(os.environ["ULTRAVOX_TEST_DATA"])


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    from tests.recordings import manifest

    return manifest(tmp_path_factory.mktemp("rows"), 20)


@pytest.fixture(scope="session")
def varied_rows(tmp_path_factory):
    from tests.recordings import varied_manifest

    return varied_manifest(tmp_path_factory.mktemp("varied"))


@pytest.fixture(scope="session")
def overfitted(tmp_path_factory):
    """A model that has learnt four clips by heart, and their manifest."""
    from tests import runs
    from tests.recordings import manifest

    folder = tmp_path_factory.mktemp("overfitted")
    clips = manifest(folder / "data", 4)
    everything = {"unfreeze_layers": [".*"]}
    return runs.train(folder / "model-v0.1", clips, max_steps=120, text_model_lora_config=everything), clips


@pytest.fixture(autouse=True)
def log(caplog):
    """Also undoes an earlier test's `run_command`, which binds the log to that test's stderr."""
    logger = logging.getLogger("ultravox")
    logger.handlers, logger.propagate = [], True
    logging.getLogger("torch.__trace").handlers = []  # with pytest's, torch.compile would write out all that it does
    caplog.set_level(logging.INFO, "ultravox")
    return caplog
