"""These tests run on a real GPU where there is one, and on the pretend GPU under scripts/pretend-gpu."""

import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or scripts/pretend-gpu")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def as_in_a_new_process(log, request):
    """And no kernel may fail its check unnoticed, as the plain code would then pass the test in its place."""
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    said = [record.getMessage() for record in log.get_records("call")]
    assert "breaks" in request.fixturenames or not [
        line for line in said if "Self-check" in line or "runs eagerly" in line
    ]
