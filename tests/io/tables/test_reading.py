import bz2
import gzip
import io
import lzma
import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from garbling import survivors

from dagnorm import DagnormError, DagnormWarning, read_table
from dagnorm.io.writing import write_csv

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
    "runs of spaces and tabs": lambda f: re.sub(
        r"\|(.*?)\|(.*)\|", r"   \1\t\2 \t ", csv(f.astype(object).fillna("NA"), sep="|", quoting=2)
    ),
    "gzip": lambda f: gzip.compress(csv(f).encode()),
    "bzip2": lambda f: bz2.compress(csv(f).encode()),
    "xz": lambda f: lzma.compress(csv(f).encode()),
    "R's row names": lambda f: f.to_csv(sep=" ", quoting=2, index_label=False, na_rep="NA"),
    "R's row names and tabs": lambda f: f.rename("car {}".format).to_csv(
        sep="\t", index_label=False
    ),
    "no-break spaces": lambda f: csv(f).replace(", o", ",\u00a0o", 1),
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
def test_a_table_longer_than_its_head_reads_the_same(name, tmp_path):
    frame = sample(12_000).replace("oil, old", "oil")
    found = read(tmp_path, SAVED[name](frame))
    assert_same(found, frame)
    assert found.index[-1] == 12_001


def test_ids_free_text_and_rows_without_a_target_are_left_out_with_a_notice(tmp_path):
    frame = sample().assign(
        customer_id=np.arange(40) * 7 + 1000,
        remark=[f"seen on visit {i}" for i in range(40)],
    )
    frame.loc[5, "price"] = np.nan
    with pytest.warns(DagnormWarning) as notices:
        found = read(tmp_path, csv(frame))
    assert_same(found, sample().drop(5))
    said = " ".join(str(notice.message) for notice in notices)
    assert all(word in said for word in ("customer_id", "remark", "line 7"))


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
        (lambda f: "House prices\n" + csv(f), "line 2: skipped the title 'House prices'"),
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


@pytest.mark.parametrize("text", ["−", "€", "é", "ß", "№ 5", "日本", "✅", "O’Neil"])
def test_one_rare_character_does_not_hide_that_a_file_is_utf_8(text, tmp_path):
    assert column(tmp_path, [f"a{text}", "b"]).iloc[0] == f"a{text}"


def test_another_encoding_can_be_named(tmp_path):
    found = read(tmp_path, "k,price\nГод,1\nДом,2\n".encode("cp1251"), encoding="cp1251")
    assert found["k"].tolist() == ["Год", "Дом"]


def test_categories_that_differ_by_case_get_a_notice_and_a_model_s_are_matched(tmp_path):
    with pytest.warns(DagnormWarning, match="different categories"):
        column(tmp_path, ["gas", "Gas", "oil"])
    with pytest.warns(DagnormWarning, match="'GAS', '1.0' read as 'gas', '1'"):
        found = column(tmp_path, ["GAS", "1.0", "new"], columns={"x": ["gas", "1"]})
    assert found.tolist() == ["gas", "1", "new"]


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (csv(sample(), header=False), "4"),
        (csv(sample(), header=False, sep=";", decimal=","), "gas"),
        (csv(sample(), header=False), None),
        ("".join(f"person {i},{i * i}\n" for i in range(9)), "4"),
        ("a,x\nb,y\na,y\nb,x\n", "x"),
        ("ill,no\n" * 5 + "well,yes\n", "no"),
        ("50+,7\n50+,3\n20-29,1\n30-39,4\n40-49,9\n", "7"),
        ("0,1\n1,1\n1,0\n0,0\n", "1"),
    ],
    ids=range(8),
)
def test_a_row_of_data_is_never_taken_for_the_header(text, target, tmp_path):
    with pytest.raises(DagnormError, match=r"line 1 looks like data.*header=False"):
        read(tmp_path, text, target=target)


def test_without_a_header_the_columns_are_numbered(tmp_path):
    found = read(tmp_path, csv(sample(), header=False), target=4, header=False)
    assert list(found) == list("1234")
    assert_same(found.set_axis(sample().columns, axis=1), sample())


@pytest.mark.parametrize(
    ("names", "header"),
    [("0,1,2", None), ("2019,2020,2021", None), ("400,410.5,y", None), ("4,9,7", True)],
)
def test_numbers_may_be_names(names, header, tmp_path):
    text = f"{names}\n1.5,2.5,8\n3.5,4,5\n"
    assert list(read(tmp_path, text, target=None, header=header)) == names.split(",")


def test_a_space_within_names_and_cells_does_not_part_them(tmp_path):
    with pytest.warns(DagnormWarning, match="without 'kg'"):
        found = read(tmp_path, "net weight\tprice\n70 kg\t1\n80 kg\t2\n9 kg\t3\n")
    assert found["net weight"].tolist() == [70, 80, 9]
    text = "view,age\n" + "Too Little,44\nAbout Right,40\n" * 9
    assert list(read(tmp_path, text, target=None)) == ["view", "age"]
    text = "view,k,my age\n" + "Too Little,a,44\nAbout Right,b,40\n" * 9
    assert list(read(tmp_path, text, target=None)) == ["view", "k", "my age"]


def test_a_table_comes_from_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(csv(sample()).encode())))
    assert_same(read_table("-", target="price"), sample())


@pytest.mark.parametrize("end", ["", "\nA note below\n"])
@pytest.mark.parametrize(
    "cells",
    [
        ['say "hi" , then go', '5" ,6"'],
        ["1. Basic"],
        ["1. Klasse", "2. Klasse", "3. Klasse"],
        ["4WD", "2WD"],
        ["1A", "2A", "3A"],
        ["40-47-84", "20-00-00"],
    ],
)
@quietly
def test_labels_come_back_unaltered(cells, end, tmp_path):
    text = csv(pd.DataFrame({"x": cells * 3, "z": 7, "price": 1})) + end
    assert read(tmp_path, text)["x"].tolist() == cells * 3


def test_a_target_of_text_or_truth_values_is_classes(tmp_path):
    assert read(tmp_path, csv(sample()), target="heating")["heating"].dtype == "category"
    with pytest.warns(DagnormWarning, match="Left out 1 of 3"):
        assert read(tmp_path, "x,price\n1,TRUE\n5,\n2,false\n")["price"].tolist() == [True, False]
    assert read(tmp_path, "x,price\n1,0\n5,1\n", categorical=["price"])["price"].iloc[0] == "0"


DAYS = pd.Series(pd.date_range("2024-01-05", periods=40, freq="9D"))


@pytest.mark.parametrize(
    "written",
    [
        DAYS,
        *map(DAYS.dt.strftime, ["%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%Y%m%d"]),
        (DAYS - pd.Timestamp("1899-12-30")).dt.days,
        (DAYS - pd.Timestamp(0)).dt.days * 86400,
    ],
)
@pytest.mark.parametrize("name", ["clean", "parquet", "xlsx"])
def test_dates_are_datetimes(name, written, tmp_path):
    found = read(tmp_path, SAVED[name](sample().assign(sale_date=written)))
    assert found["sale_date"].tolist() == DAYS.tolist()


def test_a_day_and_month_that_could_be_swapped_are_asked_about(tmp_path):
    cells = ["01/01/2024", "01/02/2024"]
    with pytest.raises(DagnormError, match=r"line 3.*'01/02/2024'.*dayfirst=True"):
        column(tmp_path, cells)
    assert [column(tmp_path, cells, dayfirst=it).iloc[1].month for it in (True, False)] == [2, 1]
    with pytest.raises(DagnormError, match=r"line 3.*not a date"):
        column(tmp_path, ["01/02/2024", "25/02/2024"], dayfirst=False)


def test_a_long_table_s_dates_and_free_text_are_told_from_its_top(tmp_path):
    when = pd.date_range("2020", periods=6000, freq="97s")
    frame = sample(6000).assign(when=when, user=[f"u{i}" for i in range(6000)])
    with pytest.warns(DagnormWarning, match=r"'user' \(free text"):
        found = read(tmp_path, csv(frame))
    assert_same(found.drop(columns="when"), sample(6000))
    assert (found["when"] == when).all()


def test_a_stray_word_among_dates_is_missing_with_a_notice(tmp_path):
    with pytest.warns(DagnormWarning, match="line 42: read 'soon' in 'x' as a missing date"):
        assert column(tmp_path, [*DAYS, "soon"]).isna().sum() == 1


def test_parquet_keeps_its_numbers_and_categories(tmp_path):
    x = [1.234, 0.1 + 0.2, 5e-324]
    frame = pd.DataFrame(
        {"x": x, "k": pd.Categorical([1, 2, None]).astype(str), "price": [1, 2, 3]}
    )
    found = read(tmp_path, SAVED["parquet"](frame.astype({"k": "category"})))
    assert (found["x"].tolist(), found["k"].dtype) == (x, "category")


def test_parquet_s_rarer_types_are_read_as_a_frame_s_are(tmp_path):
    pytest.importorskip("pyarrow", minversion="20")  # older ones cannot write string views
    wait, kinds = pd.to_timedelta([36, None], "h"), pa.array(["a", None], pa.string_view())
    columns = {"wait": wait, "k": kinds, "code": pa.array([7, np.nan]), "sold": pa.nulls(2)}
    pq.write_table(pa.table(columns), tmp_path / "t")
    wanted = {"wait": "number", "k": "either", "code": ["7"], "sold": "date"}
    with pytest.warns(DagnormWarning, match="no values in 'sold'"):
        found = read_table(tmp_path / "t", columns=wanted)
    assert found.iloc[0, :3].tolist() == [1.5, "a", "7"] and found.iloc[1].isna().all()


@pytest.mark.parametrize("far", ["XFD9000", "XFD1048576"])
def test_a_stray_cell_far_out_in_a_sheet_is_past_the_limit(far, tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"], book.active[far] = "price", 1
    book.save(stream := io.BytesIO())
    with pytest.raises(DagnormError, match="past the limit"):
        read(tmp_path, stream.getvalue())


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


@pytest.mark.parametrize("cell", ["=1+1", "#DIV/0!"])
def test_a_formula_without_a_value_is_missing_with_a_notice(cell, tmp_path):
    with pytest.warns(DagnormWarning, match="row 3 has the first of 1 missing.*formula"):
        found = read(tmp_path, workbook([["x", "price"], [5, 1], [cell, 2], [3, 3]]), sheet="data")
    assert found["x"].isna().tolist() == [False, True, False]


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


@pytest.mark.parametrize(
    "name", ["clean", "German Excel", "tabs in UTF-16", "gzip", "parquet", "xlsx"]
)
def test_damage_gives_an_error_or_a_table_of_finite_labels(name, tmp_path):
    read_whole = SAVED[name](sample())
    path = tmp_path / "table"
    path.write_bytes(read_whole.encode() if isinstance(read_whole, str) else read_whole)
    for frame in survivors(lambda file: read_table(file, target="price"), path, 80):
        assert np.isfinite(frame["price"]).all()


def test_written_text_is_never_a_formula():
    stream = io.StringIO()
    write_csv(pd.DataFrame({"=a": ["=1+1", "@x", "-3", "ok"], "b": [-1.5, 2, 3, 4]}), stream)
    assert stream.getvalue() == "'=a,b\n'=1+1,-1.5\n'@x,2.0\n-3,3.0\nok,4.0\n"


def test_a_line_break_in_the_middle_cell_is_no_stray_quote(tmp_path):
    found = read(tmp_path, 'a,k,price\n1,"two\nlines",5\n2,x,6\n3,x,7\n4,x,9\n')
    assert found["k"].tolist() == ["two\nlines", "x", "x", "x"]


@quietly
@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("late", ["", "?", "big"])
def test_a_large_file_reads_as_a_small_one_does(style, late, tmp_path, monkeypatch):
    """Its plain numbers are converted early, and their text is fetched where it is needed."""
    frame = sample(400).astype({"size": object}).assign(code=[1.5, 2.25] * 200)
    frame.loc[300, "size"], frame.loc[7, "price"] = late or 3.0, np.nan

    def outcome():
        try:
            found = read(tmp_path, csv(frame, float_format="%.2f", **style), categorical=["code"])
        except DagnormError as error:
            return str(error)
        return found.to_csv(), found.attrs

    small = outcome()
    monkeypatch.setattr("dagnorm.io.tables.delimited._LARGE", 0)
    assert outcome() == small and ("line 302" in small) == (late == "big")
