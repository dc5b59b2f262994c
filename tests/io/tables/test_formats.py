"""Cells that resemble another format are read as what they are, or are asked about."""

import io
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn
from dagnorm.io.tables.frames import read_frame
from dagnorm.io.tables.schema import Field, Schema

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")

TIMES = pd.date_range("2018-11-03 07:45:10", periods=50, freq="19h")


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "t").write_bytes(data.encode() if isinstance(data, str) else data)
        return dn.read_table(tmp_path / "t", **options)

    return read


@pytest.fixture
def column(read):
    def column(cells, name="x", **options):
        text = pd.DataFrame({name: list(cells), "y": 0.5}).to_csv(index=False)
        return read(text, target="y", **options)[name].tolist()

    return column


@pytest.mark.parametrize("name", ["date", "fecha"])
@pytest.mark.parametrize(
    ("style", "step"),
    [("%Y%m%d", "D"), ("%Y%m%d%H", "h"), ("%Y%m%d%H%M", "min"), ("%Y%m%d%H%M%S", "s")],
)
def test_digits_that_spell_dates_are_dates_under_any_name(name, style, step, column):
    assert column(TIMES.strftime(style), name) == list(TIMES.floor(step))


def test_amounts_of_eight_digits_stay_numbers(column):
    amounts = list(range(20_100_101, 20_100_241, 7))
    assert column(amounts) == amounts


def test_digits_with_a_short_year_are_not_taken_for_unix_times(column):
    with pytest.raises(dn.DagnormError, match="Unix time, or a date as yymmddhhmm"):
        column(TIMES.strftime("%y%m%d%H%M"), "date")


def test_a_model_s_numeric_date_format_goes_first(column):
    schema = Schema((Field("x", "date", date_formats=("Unix seconds",)),))
    assert column([2019070100], schema=schema) == [pd.Timestamp(2019070100, unit="s")]


@pytest.mark.parametrize(
    "style",
    [
        "%d%b%y:%H:%M:%S",
        "%d/%b/%Y:%H:%M:%S",
        "%d-%b-%y %I.%M.%S.000000000 %p",
        "%Y-%m-%d-%H.%M.%S.000000",
        "%Y%m%dT%H%M%S",
        "%Y:%m:%d %H:%M:%S",
        "%a %b %e %H:%M:%S %Y",
        "%B %d, %Y at %I:%M:%S %p",
    ],
)
def test_times_as_databases_and_logs_write_them(style, column):
    assert column(TIMES.strftime(style).str.upper().str.replace("AT ", "at ")) == list(TIMES)


@pytest.mark.parametrize("mark", "-/")
def test_financial_years_keep_their_text(mark, column):
    years = [f"{year}{mark}{year % 100 + 1:02}" for year in range(2004, 2011)] * 3
    assert column(years) == years


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$ 1,200.50", "$ -", "$ (7.25)", "($3.00)"], [1200.5, 0, -7.25, -3]),
        (["1.200,50 €", "-   €", "(7,25) €", "12,- €", "3,50- €"], [1200.5, 0, -7.25, 12, -3.5]),
        (["CHF 1'200.50", "CHF 12.–", "CHF -4"], [1200.5, 12, -4]),
        (["1 month", "2 months", "9 months"], [1, 2, 9]),
        (["1 inch", "2 inches", "1 inch", "5 inches"], [1, 2, 1, 5]),
    ],
)
def test_accounting_formats_and_singular_units(cells, values, column):
    assert column(cells) == values


def test_new_rows_may_have_only_the_singular_but_metres_are_not_milliseconds(column):
    assert column(["1 year"], schema=Schema((Field("x", "number", "years"),))) == [1]
    with pytest.raises(dn.DagnormError, match=r"'m'.*'ms'"):
        column(["1 m"], schema=Schema((Field("x", "number", "ms"),)))


@pytest.mark.parametrize("unit", [" €", " km", ""])
def test_a_point_that_may_group_thousands_is_asked_about_beside_decimal_points(unit, column):
    cells = [f"{number}{unit}" for number in ("850", "1.251", "12.900")]
    with pytest.raises(dn.DagnormError, match=r"ambiguous.*decimal"):
        column(cells)
    assert column(cells, decimal=",") == [850, 1251, 12900]


def test_ticked_answers_are_asked_about_and_grades_are_not(column):
    ticks = ["1", "1,3", "2,4", "4", ""] * 4
    with pytest.raises(dn.DagnormError, match=r"line 3.*ticked.*numeric=.*categorical="):
        column(ticks)
    assert column(ticks, categorical=["x"])[:2] == ["1", "1,3"]
    assert column([*ticks, "1,2,4"])[:2] == ["1", "1,3"]
    assert column(["1", "1,5", "2,5", "4"] * 4)[1] == 1.5
    assert column(["1", "1,3", "2,7", "3,3"] * 4)[1] == 1.3


@pytest.mark.parametrize("second", [",Response,Bus,Response", "Who?,Where?,How?,Happy?"])
def test_a_second_header_is_refused(second, read):
    rows = [f"{i},{'NS'[i % 2]},{'Bus' * (i % 3 > 0)},{'yn'[i % 5 > 1]}" for i in range(30)]
    text = "\n".join(["who,place,travel,happy", second, *rows])
    with pytest.raises(dn.DagnormError, match="line 2 looks like a second header"):
        read(text, target="happy")


def zipped(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def test_a_zip_archive_is_read_if_it_holds_one_table(read):
    files = {"data/": "", "data/t.csv": "a,b\n5,7\n", "__MACOSX/data/._t.csv": "\0"}
    assert read(zipped(files)).to_numpy().tolist() == [[5, 7]]
    with pytest.raises(dn.DagnormError, match="zip archive of 2 files"):
        read(zipped(files | {"other.csv": "a,b\n1,2\n"}))


@pytest.mark.parametrize("style", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_archive_is_refused_as_one(style, read):
    stream, table = io.BytesIO(), b"a,b\n5,7\n"
    with tarfile.open(fileobj=stream, mode="w:gz", format=style) as archive:
        member = tarfile.TarInfo("t.csv")
        member.size = len(table)
        archive.addfile(member, io.BytesIO(table))
    with pytest.raises(dn.DagnormError, match=r"is a tar archive\. Unpack it"):
        read(stream.getvalue())


def test_a_cell_that_names_an_encoding_does_not_change_the_file_s(column):
    assert column(["<meta charset=latin-1>", *["Bern"] * 3000, "Zürich"])[-1] == "Zürich"


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_cells_are_counted_before_they_are_split(end, read, monkeypatch):
    for module in "grid", "delimited":
        monkeypatch.setattr(f"dagnorm.io.tables.{module}.MAX_CELLS", 100)
    assert len(read(f"a,b{end}" + f"3,4{end}" * 50)) == 50
    with pytest.raises(dn.DagnormError, match="past the limit"):
        read(f"a,b{end}" + f"3,4{end}" * 60)


def test_many_codes_that_recur_are_categories_in_a_file_and_in_a_frame(read):
    codes = np.tile(np.arange(10_000, 12_500), 3)
    frame = pd.DataFrame({"store_id": codes, "shop": [f"s{code}" for code in codes]})
    from_file = read(frame.to_csv(index=False))
    from_frame = read_frame(frame.assign(postcode=codes.astype(str)))[0]
    for table, width in (from_file, 2), (from_frame, 3):
        assert [len(cells.cat.categories) for _, cells in table.items()] == [2500] * width


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a,b\n1,2\n,\n\n3,4\n,\n\n", [2, 3, 5, 6]),
        ("a,b\n,\n", [2]),
        ("a,b,c\n1,2,3\n,,\n4,5,6\n,,\nSource: a survey,,\n", [2, 3, 4]),
        ("k,a,b\ngas,2,3\n,,\ngas,,\n", [2, 3, 4]),
        ('a\n1\n\n""\n3\n', [2, 3, 4, 5]),
    ],
)
def test_new_rows_keep_a_row_of_empty_cells(text, lines, read):
    rows = read(text, schema=Schema((Field("a", "number"),)))
    assert rows.index.tolist() == lines and rows["a"].isna().any()


def test_predict_answers_an_empty_row_and_refuses_flags_without_effect(cli, tmp_path):
    X = pd.DataFrame({"a": np.linspace(0, 1, 40), "k": ["u", "v"] * 20})
    model, text, parquet = tmp_path / "m", tmp_path / "new.csv", tmp_path / "new.parquet"
    dn.PathNormRegressor(lam=1e-3, width=4, steps=20, n_jobs=1).fit(X, X["a"]).save(model)
    text.write_text("a,k\n0.5,u\n,\n0.25,v\n")
    X.to_parquet(parquet)
    assert cli("predict", model, text, "--keep", "k", "--json").json["kept"]["k"] == ["u", "", "v"]
    for table, *flag in (
        (text, "--no-dayfirst"),
        (text, "--century", 1950),
        (parquet, "--encoding", "cp1251"),
        (parquet, "--no-header"),
    ):
        assert flag[0] in cli("predict", model, table, *flag).err
    assert "class" in cli("predict", model, text, "--explain", "--label", "u").err


@pytest.mark.parametrize("style", ["Rp {}", "kr {}", "{} Kč"])
def test_a_currency_in_letters_is_a_unit(style, column):
    assert column([style.format(amount) for amount in (850, 20, 315)]) == [850, 20, 315]
