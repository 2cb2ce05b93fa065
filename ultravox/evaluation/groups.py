"""Scores apart the rows that share a value of one column."""

import collections
import json
from typing import Any

from ultravox.data.data_set import DataSet
from ultravox.data.sources.records import column_name
from ultravox.evaluation.metrics.estimates import Measurement
from ultravox.model.input_errors import InputError

_SAMPLED_ROWS = 200
_NO_VALUE = "(none)"


def check_column(sets: list[DataSet], column: str) -> None:
    rows = (row for data_set in sets for row in data_set.sample(_SAMPLED_ROWS))
    names = dict.fromkeys(column_name(name) for row in rows for name in row.record.values)
    if column_name(column) not in names:
        raise InputError(f"group_by is '{column}', but the columns of eval_sets are: {', '.join(names)}.")


def _value(values: dict[str, Any], column: str) -> Any:
    value = next((value for name, value in values.items() if column_name(name) == column_name(column)), None)
    return _NO_VALUE if value in (None, "") else value


def _order(label: str) -> tuple[float, str]:
    """Numbers by size, and then words."""
    try:
        return float(label), label
    except ValueError:
        return float("inf"), label


def group_scores(
    data_set: DataSet, column: str, row_numbers: list[int], measurement: Measurement, metric: str
) -> dict[str, dict[str, Any]]:
    """`row_numbers` has the row of each answer that was measured."""
    groups = collections.defaultdict(list)
    for place, number in enumerate(row_numbers):
        value = _value(data_set.source.metadata(number), column)
        groups[value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)].append(place)
    return {
        label: measurement.of_rows(groups[label]).scores(metric) | {"samples": len(groups[label])}
        for label in sorted(groups, key=_order)
    }
