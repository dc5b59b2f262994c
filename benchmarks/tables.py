"""Reading a table of a million rows, beside pandas.

python benchmarks/tables.py
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import compare

from dagnorm.files.table import read_table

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
    frame = sample()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, style in [("CSV", {}), ("CSV with decimal commas", {"sep": ";", "decimal": ","})]:
            frame.to_csv(path, index=False, **style)
            compare(
                f"Reading a {name}, a million rows of 10 columns",
                lambda: read_table(path, target="y"),
                "pandas, told the format",
                lambda style=style: pd.read_csv(path, **style),
                repeats=3,
            )
