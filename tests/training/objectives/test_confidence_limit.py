import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ultravox.training.objectives.confidence_limit import limit_for
from ultravox.training.setup.feature_settings import ConfidenceSettings

RIGHT = [(confidence / 100, True) for confidence in range(60, 100)]


@pytest.mark.parametrize(
    ("calls", "keys", "limit"),
    [
        ([*RIGHT, (0.8, False), (0.7, False)], {"wrong_share": 0.01, "withheld_share": 0}, 0.701),
        ([*RIGHT, (0.8, False), (0.7, False)], {"wrong_share": 0, "withheld_share": 0}, 0.801),
        (RIGHT, {"withheld_share": 0.25}, 0.7),
        (RIGHT, {"withheld_share": 0.25, "highest_margin": 0.65}, 0.65),
        ([(1.0, False)] * 9, {}, 1),
    ],
)
def test_the_limit_stops_wrong_calls_and_adds_what_margin_is_cheap(calls, keys, limit):
    assert limit_for(calls, 100, ConfidenceSettings(**keys)) == limit


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9999).map(lambda n: n / 10000), st.booleans()), max_size=100))
def test_no_more_wrong_calls_pass_than_are_allowed(calls):
    limit = limit_for(calls, 100, ConfidenceSettings(wrong_share=0.02))
    assert sum(confidence >= limit and not is_right for confidence, is_right in calls) <= 2
