import base64
import re
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest
from graph_cases import Case
from matplotlib.figure import Figure
from table_cases import QUICK, houses
from torch import nn

import dagnorm as dn
from dagnorm.certificates.projection import value_at

NAMES = "<b>x</b>", "[red]", "$a_$"


def drawn(figure):
    assert isinstance(figure, Figure)
    figure.draw_without_rendering()
    return figure


@pytest.mark.parametrize("seed", range(4))
def test_the_dag_draws_each_edge_in_the_style_of_its_kind(seed):
    graph = Case(seed).graph()
    for picture in dn.plots.dag, dn.plots.symbol:
        *lines, nodes = drawn(picture(graph)).axes[0].collections
        assert [len(it.get_segments()) for it in lines] == list(graph.counts.to_json().values())
        assert len(nodes.get_offsets()) == len(graph.nodes)


def test_the_adjacency_matrix_has_a_cell_for_each_edge_below_its_diagonal():
    graph = dn.ResNet(2, 4, 3, 2).to_graph()
    coloured = (drawn(dn.plots.adjacency(graph)).axes[0].images[0].get_array() < 1).any(2)
    assert coloured.sum() == np.tril(coloured, -1).sum() == len(graph.weight)


def test_a_large_network_is_drawn_by_blocks_and_refused_by_neurons():
    layers = (module for _ in range(30) for module in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()))
    net = dn.capture(nn.Sequential(*layers), (8, 64, 64))
    assert "62 layers" in drawn(dn.plots.adjacency(net)).get_suptitle()
    curve = drawn(dn.plots.layer_masses(net)).axes[0].lines[0].get_ydata()
    assert curve[-1] == pytest.approx(dn.weighted_path_norm(net).log10)
    with pytest.raises(dn.DagnormError, match="too large to draw"):
        dn.plots.dag(net)


def test_a_fits_pictures_show_its_numbers():
    regressor = dn.PathNormRegressor(**QUICK).fit(*houses())
    bars = drawn(dn.plots.importances(regressor)).axes[0].patches
    assert [bar.get_width() for bar in bars] == sorted(regressor.feature_importances_)[::-1]
    path, panels = regressor.lambda_path_, drawn(dn.plots.lambda_path(regressor)).axes
    for panel, series in zip(panels, (path.error, path.norm, path.size), strict=True):
        assert tuple(panel.lines[1].get_ydata()) == series


@pytest.mark.parametrize("sample", ["holdout", "training"])
def test_a_curve_passes_through_the_bound_of_another_n(sample):
    target = dn.barron.squared_ridge(3)
    model, X = target.sample(5), np.random.default_rng(0).random((400, 3))
    few, many = (dn.certify(model, x, target(x), sample=sample) for x in (X, X.repeat(9, 0)))
    drawn(dn.plots.bounds(few))
    for name, bound in few.bounds.items():
        if bound.status == "certified":
            assert value_at(few, bound, 3600) == pytest.approx(many.bounds[name].value, rel=1e-3)


def assert_shown_as_typed(run, page, names):
    html = page.read_text()
    assert "<b>" not in html and "<script" not in html
    assert not re.search(r'(src|href)="(?!data:)', html)
    images = map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]+)', html))
    in_pictures = "".join(text for svg in images for text in ElementTree.XML(svg).itertext())
    for name in names:
        assert name in run.out and name in unescape(html) and name in in_pictures


def test_column_names_show_as_typed(cli, tmp_path):
    X, y = houses()
    table = X.rename(columns=dict(zip(["area", "age", "heating"], NAMES, strict=True)))
    table.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    files, page = (tmp_path / "m", tmp_path / "t.csv"), tmp_path / "page.html"
    run = cli("fit", files[1], "--target", "y", "--lam", 0.01, "-o", files[0], "--report", page)
    assert_shown_as_typed(run, page, NAMES)
    assert cli("certify", *files, "--report", page).code == 0
    assert page.read_text().count("<img") == 1


def test_node_names_show_as_typed(cli, tmp_path):
    x, h, y = NAMES
    edges = [(x, h, 2, "param"), (h, y, 1, "relu"), (x, y, 0.1, "param")]
    dn.Graph.from_edges(edges, inputs=[x], outputs=[y]).to_csv(tmp_path / "g.csv")
    page = tmp_path / "page.html"
    run = cli("norm", tmp_path / "g.csv", "--paths", 1, "--report", page)
    assert_shown_as_typed(run, page, NAMES)
    cli("prune", tmp_path / "g.csv", "--amount", 0.5, "-o", tmp_path / "p.csv", "--report", page)
    assert "move by at most 0.1" in page.read_text()


@pytest.mark.filterwarnings("error")
def test_a_page_shows_names_in_any_script_without_a_warning(cli, tmp_path):
    graph = dn.Graph.from_edges([("入力", "आय", 2.0, "param")], inputs=["入力"], outputs=["आय"])
    graph.to_csv(tmp_path / "edges.csv")
    run = cli("norm", tmp_path / "edges.csv", "--report", tmp_path / "page.html")
    assert (run.code, run.err.count("\n")) == (0, 1)
