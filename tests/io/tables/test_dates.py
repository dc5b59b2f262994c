"""Dates and times in files: each is read right, or refused with the option that settles it."""

import numpy as np
import pandas as pd
import pytest

from dagnorm import DagnormError, DagnormWarning, read_table

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")


@pytest.fixture
def column(tmp_path):
    def read(cells, name="x", **options):
        pd.DataFrame({name: list(cells), "y": 0.5}).to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path / "t.csv", target="y", **options)[name]

    return read


MOMENTS = pd.Series(pd.date_range("1998-01-05 03:04:05", periods=60, freq="2347h"))


@pytest.mark.parametrize(
    "style",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y/%m/%dT%H:%M:%S.000",
        "%d.%m.%Y, %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%A, %d %B %Y %H:%M:%S",
        "%d%b%Y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%b %d, %Y %I:%M:%S%p",
        "%Y年%m月%d日 %H:%M:%S",
    ],
)
def test_a_moment_reads_the_same_in_every_style(style, column):
    assert column(MOMENTS.dt.strftime(style)).tolist() == MOMENTS.tolist()


@pytest.mark.parametrize("style", ["%YQ%q", "Q%q %Y", "%b-%y", "%m/%Y", "%B %Y", "%Y-%m", "%YM%m"])
def test_months_and_quarters_are_their_first_days(style, column):
    periods = pd.period_range("2015Q1", periods=24, freq="Q").asfreq("M", "start")
    assert column(periods.strftime(style)).tolist() == periods.to_timestamp().tolist()


@pytest.mark.parametrize("style", ["%d/%m/%y", "%d-%b-%y"])
def test_a_century_that_the_cells_leave_open_is_asked_for(style, column):
    born = pd.to_datetime(["1952-03-25", "1966-01-20", "1988-10-22", "2003-01-01"])
    with pytest.raises(DagnormError, match=r"line 2.*'x'.*century=1930"):
        column(born.strftime(style))
    assert column(born.strftime(style), century=1930).tolist() == born.tolist()


@pytest.mark.parametrize(("style", "option"), [("%y/%m/%d", "yearfirst"), ("%d/%m/%y", "dayfirst")])
def test_which_field_is_the_year_is_asked_for(style, option, column):
    days = pd.date_range("2021-03-14", periods=9)
    with pytest.raises(DagnormError, match="dayfirst=True or yearfirst=True"):
        column(days.strftime(style))
    assert column(days.strftime(style), **{option: True}).tolist() == days.tolist()


@pytest.mark.parametrize(
    "name", ["sales_to_date", "BalanceAtDate", "date_count", "pay year to date"]
)
def test_numbers_under_a_name_that_only_mentions_a_date_are_asked_about(name, column):
    amounts = [45000, 45002, 45100]
    with pytest.raises(DagnormError, match=r"an amount, or a date.*numeric=.*dates="):
        column(amounts, name)
    assert column(amounts, name, numeric=[name]).tolist() == amounts
    assert column(amounts, name, dates=[name]).iloc[0] == pd.Timestamp("2023-03-15")


@pytest.mark.parametrize("zone", ["Z", " UTC", "+09:00", "-0330", " GMT+1"])
def test_a_zone_is_kept(zone, column):
    offset = {"+09:00": 9, "-0330": -3.5, " GMT+1": 1}.get(zone, 0)
    wanted = (MOMENTS - pd.Timedelta(hours=offset)).dt.tz_localize("UTC")
    assert column(MOMENTS.astype(str) + zone).tolist() == wanted.tolist()


def test_times_with_and_without_a_zone_are_joined_only_if_it_is_named(column):
    cells = ["2024-03-01 12:00+09:00", "2024-03-01 12:00"]
    with pytest.raises(DagnormError, match=r"line 3.*no time zone.*timezone="):
        column(cells)
    assert column(cells, timezone="Asia/Tokyo").nunique() == 1


def test_a_date_in_the_other_order_is_an_error_and_one_that_is_none_a_gap(column):
    days = [f"{day}/01/2024" for day in range(13, 28)]
    with pytest.raises(DagnormError, match="line 17: '01/25/2024'"):
        column([*days, "01/25/2024"])
    with pytest.warns(DagnormWarning, match=r"line 17: read '31/02/2024'.*\(2 in all"):
        assert column([*days, "31/02/2024", "25/01/2024 25:00"]).isna().sum() == 2


def test_a_week_is_its_monday(column):
    assert column(["2020-W53", "2021W01"]).astype(str).tolist() == ["2020-12-28", "2021-01-04"]


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        (["13:30:00", "0:00:36"], [13.5, 0.01]),
        (["12:30 AM", "12:30 pm", "1:15 p.m."], [0.5, 12.5, 13.25]),
        (["36:00", "-1:30"], [36, -1.5]),
        (["1 day, 6:00:00", "2 days", "-1 days +23:00:00", "1 day"], [30, 48, -1, 24]),
        (["PT90M", "P1DT1H"], [1.5, 25]),
        (["1:12.0", "1:00:00"], [0.02, 1]),
    ],
)
def test_times_of_day_and_durations_are_days(cells, hours, column):
    np.testing.assert_allclose(24 * column(cells), hours)


def test_minutes_and_seconds_are_not_taken_for_hours_beside_longer_times(column):
    with pytest.raises(DagnormError, match="line 3: '59:30'"):
        column(["1:02:03", "59:30", "1:10:00"])


@pytest.mark.parametrize("minutes", ["", "00"])
@pytest.mark.parametrize("hours", [range(1, 25), [12, 24]])
def test_hour_24_of_a_stamp_is_the_next_midnight(hours, minutes, column):
    days = pd.date_range("2019-06-28", periods=5)
    stamps = [f"{day:%Y%m%d}{hour:02}{minutes}" for day in days for hour in hours]
    meant = [day + pd.Timedelta(hours=hour) for day in days for hour in hours]
    assert column(stamps, "date").tolist() == meant
