import io
import unicodedata

import numpy as np
import pandas as pd
import pytest
from garbling import survivors

from dagnorm import DagnormError, DagnormWarning
from dagnorm.files.table import read_table, write_csv

quietly = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")


def sample(rows=40):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(1500, 400, rows).round(2),
            "rooms": rng.integers(1, 6, rows).astype(float),
            "heating": rng.choice(["None", "gas", "Fernwärme", "oil, old"], rows),
            "price": rng.normal(0, 9, rows).round(1),
        }
    )
    frame.loc[3, "size"] = np.nan
    return frame


def csv(frame, **style):
    return frame.to_csv(index=False, **style)


def read(tmp_path, data, **options):
    (tmp_path / "t.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_table(tmp_path / "t.csv", **{"target": "price"} | options)


def assert_same(found, wanted):
    found = found.astype({"heating": str}).reset_index(drop=True)
    pd.testing.assert_frame_equal(found, wanted.reset_index(drop=True), check_dtype=False)


def typed(writer, engine):
    def write(frame):
        pytest.importorskip(engine)
        getattr(frame, writer)(stream := io.BytesIO(), index=False)
        return stream.getvalue()

    return write


SAVED = {
    "clean": csv,
    "tabs in UTF-16": lambda f: csv(f, sep="\t").encode("utf-16"),
    "German Excel": lambda f: csv(f, sep=";", decimal=",", lineterminator="\r\n").encode("cp1252"),
    "quoted decimal commas": lambda f: csv(f, decimal=","),
    "UTF-32": lambda f: csv(f).encode("utf-32"),
    "UTF-16 without a mark": lambda f: csv(f).encode("utf-16-le"),
    "bars": lambda f: csv(f, sep="|"),
    "spaces": lambda f: csv(f, sep=" ", na_rep="NA"),
    "a space after each comma": lambda f: csv(f, sep="|", quoting=2).replace("|", ", "),
    "a space after each quote": lambda f: csv(f, sep=";", quoting=1).replace('";', '" ;'),
    "accents apart": lambda f: unicodedata.normalize("NFD", csv(f)),
    "NumPy's header": lambda f: "# " + csv(f),
    "byte-order mark": lambda f: csv(f).encode("utf-8-sig"),
    "old Mac lines": lambda f: csv(f, lineterminator="\r"),
    "all quoted": lambda f: csv(f, quoting=1),
    "sep line": lambda f: "sep=|\n" + csv(f, sep="|"),
    "title rows": lambda f: "House prices,,,\nSpring survey\n\n" + csv(f),
    "empty rows": lambda f: csv(f).replace("\n", "\n,,,\n\n"),
    "stray spaces": lambda f: csv(f, sep=";").replace(";", " ; "),
    "trailing separators": lambda f: csv(f).replace("\n", ",\n"),
    "a note below": lambda f: csv(f) + "\nSource: our own survey\n",
    "an index": lambda f: f.to_csv(),
    "NA": lambda f: csv(f, na_rep="NA"),
    "thousands": lambda f: csv(f.assign(size=f["size"].map("{:,.2f}".format, "ignore"))),
    "parquet": typed("to_parquet", "pyarrow"),
    "xlsx": typed("to_excel", "openpyxl"),
}


@quietly
@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(name, tmp_path):
    assert_same(read(tmp_path, SAVED[name](sample())), sample())


@quietly
@pytest.mark.parametrize("name", ["clean", "German Excel", "all quoted", "stray spaces"])
def test_a_long_table_is_split_in_blocks_to_the_same_result(name, tmp_path):
    frame = sample(12_000).replace("oil, old", "oil")
    found = read(tmp_path, SAVED[name](frame))
    assert_same(found, frame)
    assert found.index[-1] == 12_001


def test_ids_dates_free_text_and_rows_without_a_target_are_left_out_with_a_notice(tmp_path):
    frame = sample().assign(
        customer_id=np.arange(40) * 7 + 1000,
        sold=pd.date_range("2020-01-01", periods=40),
        remark=[f"seen on visit {i}" for i in range(40)],
    )
    frame.loc[5, "price"] = np.nan
    with pytest.warns(DagnormWarning) as notices:
        found = read(tmp_path, csv(frame))
    assert_same(found, sample().drop(5))
    said = " ".join(str(notice.message) for notice in notices)
    assert all(word in said for word in ("customer_id", "sold", "remark", "line 7"))


def column(tmp_path, cells, **options):
    """Read one column of cells, which stands beside a plain target."""
    lines = [f"{cell}\t{i}" for i, cell in enumerate(cells)]
    return read(tmp_path, "\n".join(["x\tprice", *lines, ""]), **options)["x"]


@quietly
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["50%", "2.5 %"], [0.5, 0.025]),
        (["$1,200.50", "-$3", "4"], [1200.5, -3, 4]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
        (["1\u00a0200,5", "1 000"], [1200.5, 1000]),
        (["1'200.5", "1,00,000"], [1200.5, 100_000]),
        (["1,250", "1,250,000"], [1250, 1_250_000]),
        (["1,250", "2,5"], [1.25, 2.5]),
        (["70 kg", "8.5 kg", "9kg"], [70, 8.5, 9]),
        (["(5)", "−2", "3-", "１２", "1E3"], [-5, -2, -3, 12, 1000]),
        (["TRUE", "false"], [1, 0]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, values, tmp_path):
    assert column(tmp_path, cells).tolist() == values


@pytest.mark.parametrize(("mark", "value"), [(",", 1.25), (".", 1250)])
def test_a_mark_in_doubt_is_told_by_the_option_or_by_another_column(mark, value, tmp_path):
    assert column(tmp_path, ["1,250", "2,500"], decimal=mark).iloc[0] == value
    assert read(tmp_path, f"x;price\n1,250;3{mark}5\n2,500;4\n")["x"].iloc[0] == value


@pytest.mark.parametrize("stray", ["5", "5 kg", "inf", "1e999", "0x1F", "1_0"])
def test_a_number_unlike_the_others_is_an_error(stray, tmp_path):
    unit = "%" * stray.startswith("5")
    with pytest.raises(DagnormError, match=f"line 22: '{stray}'"):
        column(tmp_path, [*(f"{i * i}{unit}" for i in range(20)), stray])


@quietly
@pytest.mark.parametrize("gap", ["", "NA", "n/a", "null", "?", "-", "–", "NaN"])
def test_a_gap_among_numbers_is_missing(gap, tmp_path):
    np.testing.assert_array_equal(column(tmp_path, ["1.5", gap, "7"]), [1.5, np.nan, 7])


def test_among_categories_only_an_empty_cell_is_missing(tmp_path):
    found = column(tmp_path, ["None", "NA", "EU", "EU", ""])
    assert found.iloc[:2].tolist() == ["None", "NA"] and found.isna().sum() == 1


def test_codes_keep_their_leading_zeros(tmp_path):
    assert column(tmp_path, ["01", "02", "10", "01"]).tolist() == ["01", "02", "10", "01"]


@pytest.mark.parametrize(
    ("save", "notice"),
    [
        (lambda f: "House prices\n" + csv(f), "line 2; skipped the title 'House prices'"),
        (lambda f: csv(f) + "\nSource: our own survey\n", "line 43: skipped notes"),
        (lambda f: csv(f[:9]) + csv(f[9:]), "line 11: skipped a repeated header"),
        (lambda f: csv(f) + f",,Total,{f.price.sum()}\n", "line 42: left out a row of totals"),
        (lambda f: csv(f) + f",{f.rooms.sum()},,{f.price.sum()}\n", "left out a row of totals"),
        (lambda f: csv(f, na_rep="?"), r"line 5: read '\?' in 'size' as a missing"),
        (lambda f: csv(f.assign(rooms=f.rooms.map("${}".format))), r"'rooms' without '\$'"),
        (lambda f: csv(f).encode("cp1252"), "read as Windows-1252"),
    ],
)
def test_what_is_skipped_or_repaired_gets_a_notice(save, notice, tmp_path):
    with pytest.warns(DagnormWarning, match=notice):
        assert_same(read(tmp_path, save(sample())), sample())


def test_a_last_row_called_total_that_does_not_add_up_is_data(tmp_path):
    with pytest.warns(DagnormWarning, match="does not add up"):
        assert len(read(tmp_path, csv(sample()) + "1400,2,Total,3\n")) == 41


def test_the_index_is_the_line_past_blank_lines_and_breaks_in_cells(tmp_path):
    assert read(tmp_path, 'k,price\n\n"a\nb",1\nc,2\n').index.tolist() == [3, 5]
    assert read(tmp_path, "k,price\r\n\r\na,1\r\n\r\nc,2\r\n").index.tolist() == [3, 5]


def test_a_quote_in_tab_separated_text_may_be_a_plain_character(tmp_path):
    cells = ['"big" house', '12" pipe', '"open']
    assert column(tmp_path, cells).tolist() == cells


def test_another_encoding_can_be_named(tmp_path):
    found = read(tmp_path, "k,price\nГод,1\nДом,2\n".encode("cp1251"), encoding="cp1251")
    assert found["k"].tolist() == ["Год", "Дом"]


def test_categories_that_differ_by_case_get_a_notice_and_a_model_s_are_matched(tmp_path):
    with pytest.warns(DagnormWarning, match="different categories"):
        column(tmp_path, ["gas", "Gas", "oil"])
    with pytest.warns(DagnormWarning, match="'GAS', '1.0' read as 'gas', '1'"):
        found = column(tmp_path, ["GAS", "1.0", "new"], columns={"x": ["gas", "1"]})
    assert found.tolist() == ["gas", "1", "new"]


def workbook(rows, merge=None):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in rows:
        sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def test_a_workbook_s_sheet_is_found_and_merged_cells_fill_their_rows(tmp_path):
    data = workbook([[], ["k", "x", "price"], ["a", 1.234, 1], [None, 2, 2], ["b", 3, 3]], "A3:A4")
    with pytest.warns(DagnormWarning, match="read the sheet 'Data'"):
        found = read(tmp_path, data)
    assert (found["k"].tolist(), found["x"].to_dict()) == (list("aab"), {3: 1.234, 4: 2, 5: 3})
    with pytest.raises(DagnormError, match="Did you mean 'Data'"):
        read(tmp_path, data, sheet="Dta")


@pytest.mark.parametrize(("cell", "cause"), [("=1+1", "A3 has no saved"), ("#DIV/0!", "row 3: '#")])
def test_a_failed_formula_is_not_read_as_missing(cell, cause, tmp_path):
    with pytest.raises(DagnormError, match=cause):
        read(tmp_path, workbook([["x", "price"], [5, 1], [cell, 2], [3, 3]]), sheet="data")


def test_inference_can_be_overruled(tmp_path):
    found = read(tmp_path, csv(sample()), categorical=["rooms"], ignore=["heating"])
    assert found.dtypes.astype(str).tolist() == ["float64", "category", "float64"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (csv(sample()) + "big,2,gas,1.5\n", {}, "line 42: 'big' in the numeric column 'size'"),
        (csv(sample()), {"target": "prise"}, "Did you mean 'price'"),
        (csv(sample()) + "1,2,gas,4,5\n", {}, "line 42 has 5 cells"),
        (csv(sample()) + '1,2,"gas,4\n', {}, "line 42 has a stray or unclosed quote"),
        (csv(sample()) + "1,2\n", {}, "line 42 has 2 cells"),
        ('k,price\n"a,1\nb,2\nc",3\n', {}, "line 2 has a stray or unclosed quote"),
        (csv(sample()).replace("\n", "\nm²,count,,EUR\n", 1), {}, "line 2.*row of units"),
        (bytes(range(256)) * 9, {}, "not .*text"),
        ("a;price\n1,250;3\n2,500;4\n", {}, "ambiguous.*decimal"),
        ("a,a,price\n1,2,3\n4,5,6\n", {}, "2 columns named 'a'"),
        ("a,price\n", {}, "no rows"),
        ("", {}, "empty"),
        ("price" + ",c" * 20_000 + "\n", {}, "past the limit"),
    ],
    ids=range(13),
)
def test_a_fault_is_reported_with_its_place(text, options, cause, tmp_path):
    with pytest.raises(DagnormError, match=cause):
        read(tmp_path, text, **options)


@pytest.mark.parametrize("name", ["clean", "German Excel", "tabs in UTF-16", "parquet", "xlsx"])
def test_damage_gives_an_error_or_a_table_of_finite_labels(name, tmp_path):
    read_whole = SAVED[name](sample())
    path = tmp_path / "table"
    path.write_bytes(read_whole.encode() if isinstance(read_whole, str) else read_whole)
    for frame in survivors(lambda file: read_table(file, target="price"), path):
        assert np.isfinite(frame["price"]).all()


def test_written_text_is_never_a_formula():
    stream = io.StringIO()
    write_csv(pd.DataFrame({"=a": ["=1+1", "@x", "-3", "ok"], "b": [-1.5, 2, 3, 4]}), stream)
    assert stream.getvalue() == "'=a,b\n'=1+1,-1.5\n'@x,2.0\n-3,3.0\nok,4.0\n"
