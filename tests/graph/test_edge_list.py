import numpy as np
import pytest
from garbling import survivors
from graph_cases import Case

import dagnorm as dn

CLEAN = "source,target,weight,kind\nx,h,-2.5,param\nh,r,,relu\nr,y,0.5,fixed\nx,y,1,param\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "edges.csv").write_bytes(text.encode(encoding))
    return dn.Graph.from_csv(tmp_path / "edges.csv")


@pytest.mark.filterwarnings("ignore:.*nothing feeds")
@pytest.mark.parametrize("seed", range(10))
def test_a_written_graph_comes_back_with_its_roles_in_order(seed, tmp_path):
    graph = Case(seed).graph()
    graph.to_csv(tmp_path / "g.csv")
    back = dn.Graph.from_csv(tmp_path / "g.csv")
    for name in "inputs", "outputs", "constant", "counts":
        assert getattr(back, name) == getattr(graph, name)
    np.testing.assert_array_equal(back(Case(seed).X), graph(Case(seed).X))


@pytest.mark.parametrize(
    "name",
    [
        "=1+1",
        "#x",
        " a ",
        'say "hi"',
        "a,b",
        "two\nlines",
        "NA",
        "007",
        "'q",
        "é",
        "a;b",
        "a\u00a0b",
    ],
)
def test_any_name_survives_and_none_is_a_formula(name, tmp_path):
    edges = [(name, "h", 2.0, "param"), ("h", name * 2, 1.0, "relu")]
    dn.Graph.from_edges(edges, inputs=[name], outputs=[name * 2]).to_csv(tmp_path / "g.csv")
    back = dn.Graph.from_csv(tmp_path / "g.csv")
    assert (back.inputs, back.outputs) == ((name,), (name * 2,))
    assert ",=" not in (tmp_path / "g.csv").read_text().replace("\n", ",")


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", " \u200b"])
def test_an_unseen_difference_in_a_name_makes_no_new_node(space, tmp_path):
    text = CLEAN.replace("\nx,", "\nx 1,").replace("x 1", f"x{space}1", 1)
    for roles in "", f"# inputs,x{space}1\n# outputs,y\n":
        graph = read(tmp_path, roles + text)
        assert (graph.inputs, dn.weighted_path_norm(graph)) == (("x 1",), 2.5 * 3 * 0.5 + 1)


def test_integer_names_stay_integers(tmp_path):
    dn.Graph.from_arrays([5], [2], [3.0], [0], inputs=[5], outputs=[2]).to_csv(tmp_path / "g.csv")
    assert dn.Graph.from_csv(tmp_path / "g.csv").inputs == (5,)


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        (CLEAN.replace(",", " , ").replace("\n", "\n\n"), "utf-8"),
        ("My network\n" + CLEAN.replace("source", "Source").replace("relu", "ReLU"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_takes_its_sources_and_sinks(text, encoding, tmp_path):
    graph = read(tmp_path, text, encoding)
    assert (graph.inputs, graph.outputs) == (("x",), ("y",))
    assert dn.weighted_path_norm(graph) == 2.5 * 3 * 0.5 + 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "h,y,two,param\n", "line 6.*'two'"),
        (CLEAN + "h,y,2,relu\n", "line 6.*ReLU edge of weight 2"),
        (CLEAN + "h,y,,param\n", "line 6.*blank"),
        (CLEAN + "h,y,1,tanh\n", "line 6.*'tanh'"),
        (CLEAN + "h,,1,param\n", "line 6 has no target"),
        (CLEAN + "r,h,1,param\n", "cycle: 'h' -> 'r' -> 'h'"),
        (CLEAN.replace("weight", "wieght"), "no column 'weight'"),
        ("# edges,5\n" + CLEAN, "written with 5 edges"),
    ],
)
def test_a_fault_is_reported_with_its_place(text, cause, tmp_path):
    with pytest.raises(dn.DagnormError, match=cause):
        read(tmp_path, text)


def test_damage_gives_an_error_or_a_graph_that_measures(tmp_path):
    Case(1).graph().to_csv(tmp_path / "g.csv")
    for graph in survivors(dn.Graph.from_csv, tmp_path / "g.csv", 400):
        assert dn.path_norm(graph) >= 0
