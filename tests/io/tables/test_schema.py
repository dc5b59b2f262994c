"""A model reads new rows as it read its training rows, and refuses what contradicts that."""

import bz2
import datetime as dt
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")

QUICK = {"architecture": "two_layer", "lam": 1e-4, "width": 4, "steps": 50, "n_jobs": 1}
FLAGS = "--target", "y", "--architecture", "two_layer", "--lam", 0.001, "--width", 4, "--jobs", 1
RNG = np.random.default_rng(0)
X = RNG.uniform(1, 9, 120).round(1)
DAYS = pd.date_range("1995-01-01", periods=120, freq="37D")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(name="t.csv", **columns):
    pd.DataFrame(columns).to_csv(name, index=False, sep=";")
    return name


def saved(cells, **options):
    """Fit on a file with one column ``x``, and return the model as it is loaded again."""
    rows = dn.read_table(table(x=cells, y=np.arange(120)), target="y", **options)
    dn.PathNormRegressor(**QUICK).fit(rows[["x"]], rows["y"]).save("m")
    return dn.load("m")


def new(model, cells, **options):
    return dn.read_table(table(x=cells, z=0), schema=model.schema_, **options)["x"].tolist()


def written(form):
    return [form.format(value) for value in X]


@pytest.mark.parametrize(
    ("trained", "given", "sides"),
    [
        ("{} kg", "10 lb", "'lb'.*'kg'"),
        ("${}", "€10", r"'€'.*'\$'"),
        ("{}", "10k", "'k'.*without a unit"),
        ("{}", "10%", "'%'.*without a unit"),
        ("{}%", "10", "without a unit.*'%'"),
        ("{:.0f}:30", "90", "without a unit.*'days'"),
    ],
)
def test_another_unit_is_refused_with_both_named(trained, given, sides):
    with pytest.raises(dn.DagnormError, match=f"line 2: 'x' is.*{sides}"):
        new(saved(written(trained)), [given])


def test_a_unit_may_be_left_off_and_is_checked_in_a_frame_that_was_read():
    model = saved(written("{} kg"))
    assert new(model, ["10", "2.5"]) == [10, 2.5]
    pounds = dn.read_table(table(x=["10 lb", "20 lb", "5 lb"], z=0))
    with pytest.raises(dn.DagnormError, match=r"'lb'.*'kg'"):
        model.predict(pounds)
    pounds.attrs.clear()
    assert len(model.predict(pounds)) == 3


def test_the_labels_unit_is_checked_too(cli):
    cli("fit", table(x=X, y=written("${}")), *FLAGS, "-o", "m")
    assert "'€'" in cli("certify", "m", table(x=X + 0.01, y=written("€{}"))).err


@pytest.mark.parametrize(("mark", "value"), [(",", 1.25), (".", 1250)])
def test_the_decimal_mark_settles_what_new_rows_leave_open(mark, value):
    model = saved([text.replace(".", mark) for text in written("{}")])
    assert new(model, ["1,250"]) == [value]
    assert new(model, ["1,250", "2,5"]) == [1.25, 2.5]


def test_the_order_of_day_and_month_is_remembered_and_can_be_overruled():
    model = saved(DAYS.strftime("%d/%m/%Y"))
    assert new(model, ["03/02/2001", "03/02/01"]) == [pd.Timestamp("2001-02-03")] * 2
    for read in new, lambda model, cells: model.predict(pd.DataFrame({"x": cells})):
        with pytest.raises(dn.DagnormError, match=r"'03/25/2001'.*day first, as the model's"):
            read(model, ["03/02/2001", "03/25/2001"])
    assert new(model, ["03/02/2001"], dayfirst=False) == [pd.Timestamp("2001-03-02")]


def test_the_century_is_remembered():
    model = saved((DAYS - pd.DateOffset(years=60)).strftime("%d-%b-%y"), century=1920)
    assert [day.year for day in new(model, ["01-Jan-25", "01-Jan-19"])] == [1925, 2019]
    with pytest.raises(dn.DagnormError, match="century"):
        new(saved(DAYS), ["01-Jan-55"])


@pytest.mark.parametrize("zoned_first", [True, False])
def test_times_with_and_without_a_zone_meet_only_if_it_is_named(zoned_first):
    model = saved(DAYS.tz_localize("Asia/Tokyo") if zoned_first else DAYS)
    noon = pd.Timestamp("2001-01-01 12:00")
    given, wanted = (noon, noon.tz_localize("Asia/Tokyo"))[:: 1 if zoned_first else -1]
    with pytest.raises(dn.DagnormError, match=r"time zone.*timezone="):
        new(model, [given])
    with pytest.raises(dn.DagnormError, match=r"time zone.*tz_"):
        model.predict(pd.DataFrame({"x": [given]}))
    assert new(model, [given], timezone="Asia/Tokyo") == [wanted]


def test_a_frame_s_gaps_match_the_marker_that_the_file_had():
    model = saved(np.repeat(["None", "Mild", "Severe"], 40))
    by_pandas = pd.DataFrame({"x": [None, "mild"]})
    np.testing.assert_array_equal(
        model.predict(by_pandas), model.predict(pd.DataFrame({"x": ["None", "Mild"]}))
    )


def test_an_older_file_reads_categories_as_it_did():
    model = dn.load(Path(__file__).parents[2] / "tabular/estimators/fixtures/v2-accuracy.dagnorm")
    rows = pd.DataFrame({"area": 90, "age": 5, "noise": 0, "heating": ["gas", "GAS", "", "new"]})
    known, *unseen = model.predict(rows)
    assert len(set(unseen)) == 1 and known != unseen[0]


@pytest.mark.parametrize(
    "cells",
    [
        ["01/02/2024"] * 3,
        ["25/03/52"] * 3,
        ["1,250"] * 3,
        ["2024-01-01 10:00Z"] * 3,
        ["1", "2", "big"],
        [45000, 45001, 45002],
    ],
)
def test_a_remedy_names_only_flags_that_the_command_has(cells, cli):
    path = table("new.csv", x=cells, due_to_date=cells, y=[1, 2, 3])
    commands = [["certify", path, "--predictions", "due_to_date", "--target", "y"]]
    for trained in DAYS, np.arange(120) % 7:
        saved(trained).save(name := f"m{len(commands)}")
        commands += [["predict", name, path], ["certify", name, path]]
    for command in commands:
        named = set(re.findall(r"--[a-z-]+", cli(*command).err))
        assert named <= set(re.findall(r"--[a-z-]+", cli(command[0], "--help").out))


def test_a_row_of_units_gets_no_prediction():
    model = saved(X)
    with pytest.raises(dn.DagnormError, match=r"line 2.*row of units"):
        dn.read_table(table(x=["-", "2.5", "7"], y=["$", "5", "15"]), schema=model.schema_)


@pytest.mark.parametrize(
    ("classes", "kept"),
    [(["TRUE", "FALSE"], 100), (["0", "1"], 100), (["yes", "no"], 100), (["EU", "US"], 120)],
)
def test_na_is_no_class_unless_the_classes_are_such_codes(classes, kept, cli):
    y = np.where(np.arange(120) < 20, "NA", np.where(X > 5, *classes))
    flags = *FLAGS, "--task", "classification", "-o", "m", "--json"
    found = cli("fit", table(x=X + RNG.random(120), y=y), *flags).json
    assert found["training_rows"] + found["holdout_rows"] == kept
    checked = cli("certify", "m", table(x=X + RNG.random(120), y=y), "--json").json
    assert checked["certificate"]["n"] == kept


@pytest.mark.parametrize(
    ("truth", "guess", "wrong"),
    [
        (["4100000000000000001", "4100000000000000002"], None, 1),
        (["01", "001"], None, 1),
        (["1.10", "1.1"], None, 1),
        (["01", "02"], ["001", "002"], 1),
        (["01", "02"], ["1", "2"], 0),
        (["Yes", "No"], ["yes", "NO"], 0),
        (["TRUE", "FALSE"], ["1.0", "0.0"], 0),
    ],
)
def test_predicted_classes_match_as_a_model_s_do(truth, guess, wrong, cli):
    which = RNG.integers(2, size=120)
    path = table(y=np.array(truth)[which], guess=np.array(guess or truth[::-1])[which])
    flags = "--predictions", "guess", "--target", "y", "--task", "classification", "--json"
    assert cli("certify", path, *flags).json["certificate"]["empirical_risk"] == wrong


def test_labels_are_read_as_columns_are():
    rows, model = pd.DataFrame({"x": X}), dn.PathNormRegressor(**QUICK)
    waits = pd.Series(pd.to_timedelta(X, unit="D")).dt.round("s")
    wanted = model.fit(rows, X).predict(rows)
    for y in waits.dt.as_unit("s"), waits.dt.as_unit("ns"), waits.astype(str), written("{}"):
        np.testing.assert_allclose(model.fit(rows, y).predict(rows), wanted, rtol=1e-4)
    for y in waits.mask(X > 8), np.ma.masked_greater(X, 8), ["NA", *X[1:]]:
        with pytest.raises(dn.DagnormError, match="missing in"):
            model.fit(rows, y)
    with pytest.raises(dn.DagnormError, match="no class"):
        dn.PathNormClassifier(**QUICK).fit(rows, np.ma.masked_greater(X.astype(int), 7))


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "order"])
def test_an_index_in_another_order_is_refused(name):
    rows, model = pd.DataFrame({"x": X}), dn.PathNormRegressor(**QUICK)
    given = {"y": X, name: rows["x"][::-1]}
    with pytest.raises(dn.DagnormError, match=f"{name} has the same index as X"):
        model.fit(rows, **given)
    model.fit(rows, **given | {name: rows["x"].set_axis(rows.index + 500)})


@pytest.mark.parametrize(
    "order",
    [
        DAYS.strftime("%d/%m/%Y"),
        pd.Categorical(DAYS.strftime("%d %b %Y")),
        [str(i) for i in range(120)],
        pd.Categorical.from_codes(np.arange(120) // 24, [*"zyxwv"], ordered=True),
    ],
    ids=range(4),
)
def test_an_order_is_not_sorted_by_its_letters(order):
    model, y = dn.PathNormRegressor(**QUICK, holdout=0.2), np.arange(120.0)
    assert dn.evaluate(model, X[:, None], y, order=order).y.min() == 96
    with pytest.raises(dn.DagnormError, match="needs numbers or dates"):
        model.fit(X[:, None], y, order=["spring", "autumn"] * 60)


def test_a_frame_that_was_read_is_not_judged_again(recwarn):
    path = table(id=np.arange(120), x=written("{} kg"), y=X)
    rows = dn.read_table(path, target="y", numeric=["id"])
    recwarn.clear()
    model = dn.PathNormRegressor(**QUICK).fit(rows.drop(columns="y"), rows["y"])
    assert not [it for it in recwarn if "'id'" in str(it.message) or "kg" in str(it.message)]
    assert [field.unit for field in model.schema_.columns] == ["", "kg"]
    rows.to_parquet("kept.parquet")


def test_sizes_in_two_units_are_categories_with_a_notice():
    sizes = [f"{i % 50 + 1}{'Mk'[i % 3 == 0]}" for i in range(400)]
    with pytest.warns(dn.DagnormWarning, match="'x' is mostly numbers, but also holds '1k'"):
        dn.read_table(table(x=sizes, y=0.5), target="y")


def test_two_columns_of_one_name_can_be_ignored_and_bzip2_has_any_level():
    Path("t").write_bytes(bz2.compress(b"k,x,k,y\na,1.5,b,2\nc,3.5,d,4\n", 1))
    assert dn.read_table("t", ignore=["k"]).to_numpy().tolist() == [[1.5, 2], [3.5, 4]]


def test_a_workbook_s_times_are_days_and_its_unsaved_formulas_are_refused():
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["wait", "at", "x"])
    for hours in range(6, 42, 6):
        book.active.append([dt.timedelta(hours=hours), dt.time(hours % 24), "=A2*2"])
    book.create_chartsheet("chart", 0).add_chart(pytest.importorskip("openpyxl.chart").BarChart())
    book.save("t.xlsx")
    rows = dn.read_table("t.xlsx")
    assert (24 * rows["wait"]).tolist() == [*range(6, 42, 6)] and (rows["wait"] % 1).equals(
        rows["at"]
    )
    with pytest.raises(dn.DagnormError, match="no saved value in 'x'"):
        dn.read_table("t.xlsx", columns={"x": "number"})
