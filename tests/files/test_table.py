import io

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
        ("a;price\n1,250;3\n2,500;4\n", {}, "ambiguous.*--decimal"),
        ("a,a,price\n1,2,3\n4,5,6\n", {}, "2 columns named 'a'"),
        ("a,price\n", {}, "no rows"),
        ("", {}, "empty"),
        ("price" + ",c" * 20_000 + "\n", {}, "past the limit"),
    ],
    ids=range(9),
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
