"""Plain columns skip the general reader, and must come out as if they had not."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from dagnorm._common.errors import DagnormError, holding_notices
from dagnorm.io.tables.frames import read_vector
from dagnorm.io.tables.new_columns import read_new_columns
from dagnorm.io.tables.schema import Field

FIELDS = [
    Field("c", "number", unit=""),
    Field("c", "number", unit="%"),
    Field("c", "category", levels=("gas", "1", "0.1", "NA")),
    Field("c", "category", levels=("gas", "True", "0.1", "", None), lenient=False),
    Field("c", "date", zone=""),
    Field("c", "date", zone="UTC"),
]
NOON = pd.Timestamp("2024-03-01 12:00")
CELLS = [
    *(1, 1.0, True, np.int64(1), np.float32(0.1), Decimal("1.5"), 10**400, np.inf),
    *(None, np.nan, pd.NA, pd.NaT, "", " ", "NA"),
    *("gas", " GAS", "oil", "1", "5%", "\ud800", ("gas",)),
    *(NOON, NOON.tz_localize("Asia/Tokyo"), date(2024, 3, 1), "2024-03-01"),
]


def outcome(read, rows):
    with holding_notices() as notices:
        try:
            return [None if pd.isna(cell) else cell for cell in read(rows)], notices
        except DagnormError as error:
            return str(error)


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.kind)
@pytest.mark.parametrize("rows", [1, 30])
def test_records_and_frames_are_read_as_the_general_reader_reads_them(field, rows):
    def read(X):
        return read_new_columns(X, [field], named=True, estimator="").to_frame()[0]

    def read_in_general(series):
        return read_vector(series, "c", field)[0]

    for cell in CELLS:
        series = pd.Series([cell] * rows, dtype=object if isinstance(cell, str | int) else None)
        expected = outcome(read_in_general, series)
        assert outcome(read, [{"c": cell}] * rows) == expected, cell
        assert outcome(read, series.to_frame("c")) == expected, cell
