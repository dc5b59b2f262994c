"""Reading a table of a million rows, beside pandas."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import compare

import dagnorm as dn

ROWS = 10**6


def sample():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{j}": rng.normal(50, 20, ROWS).round(4) for j in range(6)})
    frame["count"] = rng.integers(0, 100, ROWS)
    frame["city"] = rng.choice(["Lyon", "Köln", "Porto", "Gdańsk"], ROWS)
    frame["grade"] = rng.choice(list("ABCDEFG"), ROWS)
    frame["y"] = rng.normal(size=ROWS)
    frame.loc[::100, "x0"] = np.nan
    return frame


def reading():
    frame, european = sample(), {"sep": ";", "decimal": ","}
    formats = {
        "CSV": (frame.to_csv, pd.read_csv),
        "CSV with decimal commas": (
            partial(frame.to_csv, **european),
            partial(pd.read_csv, **european),
        ),
        "Parquet file": (frame.to_parquet, pd.read_parquet),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table")
        for name, (write, read) in formats.items():
            write(path, index=False)
            compare(
                f"Reading a {name}, a million rows of 10 columns",
                lambda: dn.read_table(path, target="y"),
                "pandas, told the format",
                partial(read, path),
            )
