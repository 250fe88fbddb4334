import math

import numpy as np
import pandas as pd
import pytest

from embedgauge.batch.limits import Limits
from embedgauge.encoders.partitions import partition_masks
from embedgauge.encoders.repository import ModelRepository
from embedgauge.errors import InvalidInputError, NonFiniteError, TooLargeError
from tests.support.models import tabular_model

ROW = {"a": 1, "b": 2.5, "c": True, "d": -4, "e": 5}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tabular_model(folder / "toy", "abcde")
    return ModelRepository(folder)


@pytest.mark.parametrize(
    ("columns", "partitions", "ratio", "expected"),
    [
        (5, 2, 0.1, ["abcd", "cde"]),
        (5, 2, 0, ["abc", "de"]),
        (8, 3, 0.5, ["abcde", "defgh", "efgh"]),
        (10, 4, 0.1, ["abcd", "defg", "ghi", "hij"]),
        (4, 3, 0.9, ["abc", "cd", "cd"]),
        (2, 2, 0.1, ["ab", "ab"]),
        (3, 1, 0.5, ["abc"]),
    ],
)
def test_transtabs_rule(columns, partitions, ratio, expected):
    masks = partition_masks(columns, partitions, ratio)
    assert ["".join("abcdefghij"[i] for i in np.flatnonzero(mask)) for mask in masks] == expected


@pytest.mark.parametrize(
    "inputs",
    [
        [ROW],
        [dict(reversed(ROW.items())) | {"note": "ignored"}],
        pd.DataFrame([ROW])[list("ecabd")],
        pd.DataFrame([ROW]).to_records(index=False),
    ],
)
def test_each_partition_sees_its_own_columns_matched_by_name(repository, inputs):
    assert repository.embed("toy", inputs).batch.vectors.tolist() == [
        [[1, 2.5, 1, -4, 0, 1, 1, 1, 1, 0], [0, 0, 1, -4, 5, 0, 0, 1, 1, 1]]
    ]


def test_many_rows_keep_their_order_labels_and_ids(repository):
    numbers = list(range(2500))
    batch = repository.embed("toy", [ROW | {"c": n} for n in numbers], numbers, numbers).batch
    assert batch.vectors[:, :, 2].tolist() == [[n, n] for n in numbers]
    assert batch.labels.per_row() == batch.ids == numbers


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"a": 1, "b": 1, "c": 1, "e": 1}, InvalidInputError, "lacks the column 'd'"),
        ({"a": 1, "b": 1, "c": 1}, InvalidInputError, "lacks the columns 'd', 'e'"),
        ([1, 2, 3, 4, 5], InvalidInputError, "is a list; this model takes an object"),
        (ROW | {"b": "2.5"}, InvalidInputError, "holds text in the column 'b'"),
        *[
            (ROW | {"e": value}, NonFiniteError, "holds no finite float32 number in the column 'e'")
            for value in (None, math.nan, -math.inf, 1e39, 10**400)
        ],
    ],
)
def test_a_bad_row_is_refused_with_its_column(repository, row, kind, message):
    with pytest.raises(kind, match=f"inputs row 1 {message}"):
        repository.embed("toy", [ROW, row])


def test_partitions_count_towards_the_limit(repository):
    with pytest.raises(TooLargeError, match="inputs has 6 vectors"):
        repository.embed("toy", [ROW] * 3, limits=Limits(max_vectors=5))
