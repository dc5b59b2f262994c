"""A fit's page, and the pictures of what its columns do."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest
from table_cases import QUICK, houses

import dagnorm as dn
from dagnorm.report import accuracy

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")


@pytest.fixture(scope="module")
def numbers():
    X, y = houses()
    return dn.evaluate(dn.PathNormRegressor(holdout=0.25, **QUICK), X, 1000 * y)


@pytest.fixture(scope="module")
def classes():
    X, y = houses()
    labels = pd.qcut(y, 3, ["cheap", "fair", "dear"]).astype(str)
    return dn.evaluate(dn.PathNormClassifier(holdout=0.25, **QUICK), X, labels)


@pytest.mark.parametrize(
    ("name", "pictures"),
    [
        ("numbers", "Predicted against actual.*The errors"),
        ("classes", "Right and wrong.*probabilities"),
    ],
)
def test_the_page_reads_top_down_and_folds_the_workings(name, pictures, request, tmp_path):
    request.getfixturevalue(name).save(tmp_path / "page.html")
    html = re.sub(
        r'src="[^"]*"|<style>.*</style>', "", (tmp_path / "page.html").read_text(), flags=re.S
    )
    shown, folded = unescape(html).split("<details>")
    order = (
        f"confidence.*Accuracy.*a linear model.*{pictures}.*that matter.*column does.*Conditions"
    )
    assert re.search(order, shown, re.S) and "Not drawn" not in html
    assert "λ" in folded and not re.search(r"λ|ReLU|\de[+-]\d", shown)


def test_the_confusion_matrix_counts_the_held_rows(classes):
    names = classes.estimator.classes_
    table = pd.crosstab(names[classes.y.astype(int)], classes.estimator.predict(classes.X))
    texts = [int(text.get_text()) for text in accuracy.confusion(classes).axes[0].texts]
    assert texts == table.to_numpy().ravel().tolist()


def test_the_calibration_points_average_to_the_accuracy(classes):
    points = accuracy.calibration(classes).axes[0].containers[0].lines[0].get_ydata()
    assert np.mean(points) == pytest.approx(classes.scores["network"].accuracy, abs=0.01)


def test_an_effect_curve_has_the_slope_of_the_truth(numbers):
    area, heating = dn.plots.effects(numbers.estimator, numbers.X, ["area", "heating"]).axes
    assert np.polyfit(*area.lines[-1].get_data(), 1)[0] == pytest.approx(3000, rel=0.15)
    bars = [bar.get_width() for bar in heating.patches]
    assert heating.get_yticklabels()[0].get_text() == "None"
    assert bars[1] - bars[0] == pytest.approx(60_000, rel=0.3)
    with pytest.raises(dn.DagnormError, match="Did you mean 'area'"):
        dn.plots.effects(numbers.estimator, numbers.X, ["aera"])


@pytest.mark.parametrize("name", ["numbers", "classes"])
def test_an_explanation_leads_from_the_baseline_to_the_prediction(name, request):
    estimator, X = (found := request.getfixturevalue(name)).estimator, found.X
    wanted = estimator.predict_proba(X[:1]).max() if found.classes else estimator.predict(X[:1])[0]
    for row in X[:1], X.iloc[0], X.to_numpy()[0]:
        last = dn.plots.explanation(estimator, row).axes[0].patches[-1]
        assert last.get_x() + last.get_width() == pytest.approx(wanted)
    with pytest.raises(dn.DagnormError, match="one row"):
        dn.plots.explanation(estimator, X)


@pytest.mark.parametrize("case", ["a constant label", "an array", "many classes", "dates and gaps"])
def test_an_awkward_fit_still_gets_its_whole_page(case, tmp_path):
    X, y = houses(60)
    estimator = dn.PathNormRegressor(holdout=0.05, lam=0.001, width=8)
    if case == "a constant label":
        y = y * 0
    elif case == "an array":
        X, y = X.iloc[:, :3].to_numpy(), y.to_numpy()
    elif case == "many classes":
        estimator, y = dn.PathNormClassifier(holdout=0.3, lam=0.001, width=8), y // 12
    else:
        sold = pd.Timestamp("2020") + pd.to_timedelta(y.where(y > 300), "D")
        X, estimator = pd.DataFrame({"sold": sold, "none": None}), estimator.set_params(holdout=0.3)
    dn.evaluate(estimator, X, y).save(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") >= 3
