"""A small table with categories and gaps, and settings that fit it in a moment."""

import numpy as np
import pandas as pd

QUICK = {"width": 8, "folds": 2, "steps": 60}


def houses(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "area": rng.uniform(40, 200, rows).round(1),
            "age": rng.uniform(0, 80, rows).round(),
            "noise": rng.normal(size=rows).round(2),
            "heating": rng.choice(["None", "gas", "Fernwärme"], rows),
        }
    )
    price = 3 * X["area"] + 4 * (X["age"] - 40).abs() - 60 * (X["heating"] == "None")
    X.loc[::50, "age"] = np.nan
    return X, (price + rng.normal(0, 10, rows)).round(1).rename("price")
