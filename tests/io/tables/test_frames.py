"""A frame's columns, whatever their dtype."""

import datetime as dt
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dagnorm import DagnormError, DagnormWarning
from dagnorm.io.tables.dates import in_days
from dagnorm.io.tables.frames import as_frame, as_vector, match_columns, read_frame, read_vector
from dagnorm.io.tables.schema import Field


def kind_of(cells):
    return read_frame(cells.to_frame("c"))[1][0].kind


def read_as(kind, cells, levels=()):
    column = pd.Series(read_vector(cells, "c", Field("c", kind, levels=tuple(levels)))[0])
    if kind == "category":
        return [None if pd.isna(cell) else cell for cell in column]
    return in_days(column) if kind == "date" else column.to_numpy()


def arrow(values, kind=None, encoded=False):
    array = pa.array(values, kind)
    return pd.Series(pd.arrays.ArrowExtensionArray(array.dictionary_encode() if encoded else array))


NUMBERS = {
    "floats": pd.Series([1, None, 0]),
    "nullable": pd.Series([1, None, 0], dtype="Int8"),
    "booleans": pd.Series([True, None, False], dtype="boolean"),
    "objects": pd.Series([True, pd.NA, False], dtype=object),
    "decimals": pd.Series([Decimal("1.0"), None, Decimal(0)]),
    "Arrow": arrow([1, None, 0]),
    "Arrow booleans": arrow([True, None, False]),
}
AS_TEXT = {
    "text": pd.Series(["1", None, "0.0"]),
    "words": pd.Series(["TRUE", None, "false"], dtype=object),
    "categories": pd.Series([True, None, False], dtype="category"),
    "Arrow text": arrow(["1", None, "0"], pa.large_string()),
    "Arrow dictionary": arrow(["1", None, "0"], encoded=True),
}
MOMENTS = pd.Series(pd.to_datetime(["2024-01-31", None, "1979-12-01"]))
DATES = {
    "datetimes": MOMENTS,
    "in a zone": MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "periods": MOMENTS.dt.to_period("D"),
    "dates": MOMENTS.dt.date,
    "Arrow dates": arrow([dt.date(2024, 1, 31), None, dt.date(1979, 12, 1)]),
    "Arrow timestamps": arrow(MOMENTS),
    **{
        style: MOMENTS.dt.strftime(style)
        for style in [
            *[
                "%Y-%m-%d",
                "%Y/%m/%d",
                "%Y-%m-%dT%H:%M:%SZ",
                "%d.%m.%Y",
                "%m/%d/%y",
                "%d/%m/%Y %H:%M",
            ],
            *["%m/%d/%Y %I:%M %p", "%d %b %Y", "%B %d, %Y", "%a, %d %b %Y"],
        ]
    },
}


@pytest.mark.parametrize("name", NUMBERS | AS_TEXT)
def test_a_column_reads_the_same_in_every_dtype(name):
    cells = (NUMBERS | AS_TEXT)[name]
    assert kind_of(cells) == (
        "category" if name in ("categories", "Arrow text", "Arrow dictionary") else "number"
    )
    np.testing.assert_array_equal(read_as("number", cells), [1, np.nan, 0])
    for yes, no in ("True", "False"), ("1", "0"):
        assert read_as("category", cells, [no, yes, None]) == [yes, None, no]


def test_a_known_category_is_matched_only_where_that_is_beyond_doubt():
    cells = pd.Series([1, np.float32(0.1), 7, 2**24 + 1], dtype=float)
    known = ["01", "001", "0.1", "07", str(2**24)]
    assert read_as("category", cells, known) == ["1", "0.1", "07", str(2**24 + 1)]
    others = ["007", "12345678.6"]
    assert read_as("category", pd.Series(others), ["07", "12345678.5"]) == others


@pytest.mark.parametrize("name", DATES)
def test_dates_in_every_dtype_and_spelling_are_days(name):
    assert kind_of(DATES[name]) == "date"
    np.testing.assert_array_equal(read_as("date", DATES[name]), [19753, np.nan, 3621])


def test_a_day_and_month_that_could_be_swapped_are_asked_about():
    cells = pd.Series(["01/02/2024", "03/04/2024"])
    with pytest.raises(DagnormError, match=r"day first or the month first.*pd\.to_datetime"):
        kind_of(cells)


@pytest.mark.parametrize("stray", ["soon", "01/25/2024", "01/25/2024 1:00 PM", "31/02/2024", 5])
def test_a_cell_that_is_no_date_like_the_others_is_refused(stray):
    with pytest.raises(DagnormError, match=r"Row 2: .* is not a date"):
        read_as("date", pd.Series(["25/01/2024", "26/01/2024", stray]))


def test_masked_cells_are_missing_and_a_storage_unit_changes_nothing():
    masked = np.ma.masked_equal([[1, -9], [3, 4]], -9)
    assert as_frame(masked).isna().to_numpy().tolist() == masked.mask.tolist()
    assert as_vector(masked[:, 1], "y", 2).isna().tolist() == [True, False]
    for unit in "s", "ms", "ns":
        waits = np.array([[36], ["NaT"]], "timedelta64[h]").astype(f"timedelta64[{unit}]")
        np.testing.assert_array_equal(read_frame(as_frame(waits))[0][0], [1.5, np.nan])


def test_text_in_a_frame_is_numbers_unless_it_was_made_text_on_purpose():
    ages = [str(20 + i % 30) for i in range(90)]
    assert kind_of(pd.Series([" ", *ages])) == "number"
    with pytest.warns(DagnormWarning, match="'age' is whole numbers held as text"):
        assert read_frame(pd.DataFrame({"age": ages}))[1][0].kind == "category"
    fields = read_frame(as_frame(np.array([["1", "01"], ["2", "001"]])))[1]
    assert [field.kind for field in fields] == ["number", "category"]


def test_a_column_without_values_keeps_its_kind_and_is_missing_in_any():
    assert kind_of(pd.Series([None, None], dtype="string")) == "category"
    for cells in pd.Series([np.nan]), pd.Series([None]), pd.Series([pd.NaT]), pd.Series(["NA"]):
        assert np.isnan([*read_as("date", cells), *read_as("number", cells)]).all()


def test_an_object_array_keeps_the_type_of_each_column():
    frame = pd.DataFrame({"x": [1.5, np.nan], "k": ["a", None], "t": MOMENTS[:2]})
    found = as_frame(frame.to_numpy())
    assert [kind_of(cells) for _, cells in found.items()] == ["number", "category", "date"]
    assert read_frame(as_frame([["1.5", 2]]))[0].iloc[0].tolist() == [1.5, 2]


@pytest.mark.parametrize(("fitted", "given"), [([2, 0, 1], [0, 1, 2]), ([0, 1, 2], [2, 0, 1])])
def test_integer_names_are_names_but_an_array_goes_by_position(fitted, given):
    frame, names = pd.DataFrame([given], columns=given), list(map(str, fitted))
    for X, wanted in (frame, fitted), (frame.to_numpy(), given):
        assert match_columns(as_frame(X), names, named=fitted[0] != 0).iloc[0].tolist() == wanted


def test_ids_and_free_text_get_a_notice_and_other_columns_none():
    n = np.arange(40)
    fine = pd.DataFrame({"price": n**2 + 5, "k": ["a", "b"] * 20, "on": pd.Categorical(n)})
    with warnings.catch_warnings(action="error"):
        read_frame(fine)
    with pytest.warns(DagnormWarning, match=r"'userId' \(an ID\), 'note' \(free text"):
        read_frame(fine.assign(userId=n * 7, note=[f"visit {i}" for i in n]))
