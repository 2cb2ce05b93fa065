"""The shipped recipes at full size, on the pretend GPU with only shapes. docs/gpu.md has the figures."""

import functools

import pytest

from tests import pretend_cuda, tiny_models

if not pretend_cuda.IS_ON:
    pytest.skip("needs scripts/pretend-gpu", allow_module_level=True)

from tests.gpu.planned import SETTINGS, flags_of, planned
from tests.pretend_cuda.rehearsal import rehearse

SOME = ["70b", "8b", "1b accumulating", "1b cached", "1b own prompts"]


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    @functools.cache
    def of(name):
        words = flags_of(name, tmp_path_factory.mktemp("rehearsal"))
        return rehearse(words), words

    return of


def test_70b_on_8_gpus_is_bound_by_its_products(rehearsed):
    run, _ = rehearsed("70b")
    assert run.step.gathered_bytes <= 280e9 and run.peak_bytes <= 72e9
    assert run.gathering_seconds < 0.7 * run.needed_seconds
    assert run.step.waits.total() == 1


def test_8b_spends_its_time_in_needed_products(rehearsed):
    run, _ = rehearsed("8b")
    assert run.is_compiled and run.needed_seconds <= run.step.product_seconds and run.needed_share >= 0.8
    assert run.step.kernels < 2500 and run.step.waits.total() == 1


def test_a_model_that_fits_is_gathered_once_for_all_passes_of_a_step(rehearsed):
    run, _ = rehearsed("1b accumulating")
    llm, encoder, projector = 1.236e9, 0.637e9, 0.046e9
    assert run.step.gathered_bytes == pytest.approx(2 * (llm + encoder) + 4 * projector, rel=0.01)


@pytest.mark.parametrize("name", SETTINGS if tiny_models.LONG else SOME)
def test_the_plan_is_never_under_the_peak_and_models_the_time(name, rehearsed):
    run, words = rehearsed(name)
    plan = planned(words)
    assert 1 <= 1e9 * plan["tensors"] / run.peak_bytes <= 1.15
    if name == "1b cached":
        return  # the time is modelled with no cache
    assert plan["products"] == pytest.approx(run.step.product_seconds, rel=0.1)
    assert plan["other kernels"] == pytest.approx(run.step.other_seconds, rel=0.3)
    assert plan.get("gathering", 0) == pytest.approx(run.gathering_seconds, rel=0.1)
