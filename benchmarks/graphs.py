"""Graph sweeps beside SciPy's sparse kernels, and their growth with the number of edges."""

import time

import numpy as np
from harness import compare, duration, markdown, medians, peak_memory, print_header
from scipy.sparse import eye_array
from scipy.sparse.linalg import spsolve_triangular

from dagnorm import Graph, weighted_path_norm as norm

INPUTS, OUTPUTS, EDGES_PER_NODE = 100, 10, 10


def random_arrays(edges, *, reach=None, shuffled=False):
    """Each edge has a uniform head, and a tail among the ``reach`` nodes before it, or all."""
    rng, nodes = np.random.default_rng(0), edges // EDGES_PER_NODE
    target = rng.integers(INPUTS, nodes, edges, dtype=np.int32)
    span = target if reach is None else np.minimum(target, reach)
    source = target - 1 - rng.integers(0, span, dtype=np.int32)
    kind = rng.choice(np.array([0, 0, 0, 1, 2], np.int8), edges)
    weight = np.where(kind == 2, 1.0, rng.normal(0, 0.3, edges))
    name = rng.permutation(nodes).astype(np.int32) if shuffled else np.arange(nodes, dtype=np.int32)
    roles = {"inputs": name[:INPUTS], "outputs": name[-OUTPUTS:]}
    return (name[source], name[target], weight, kind), roles


def random_graph(edges, **options):
    arrays, roles = random_arrays(edges, **options)
    return Graph.from_arrays(*arrays, **roles)


def norm_rows(name, graph):
    symbol = graph.symbol(3, absolute=True)
    ones = np.ones(len(graph.nodes))
    compare(name, lambda: norm(graph), "sparse matrix-vector product", lambda: symbol @ ones)
    return symbol


def against_scipy():
    graph = random_graph(10**7)
    symbol = norm_rows("Norm, 10 million edges", graph)
    system = (eye_array(symbol.shape[0], format="csr") - symbol).tocsr()
    start = (np.arange(symbol.shape[0]) < INPUTS).astype(float)

    def solve():
        return spsolve_triangular(system, start, unit_diagonal=True)[-OUTPUTS:].sum()

    np.testing.assert_allclose(float(norm(graph)), solve(), rtol=1e-9)
    compare("Norm, 10 million edges", lambda: norm(graph), "spsolve_triangular", solve)

    deep = random_graph(10**7, reach=1000)
    norm_rows(f"Norm, 10 million edges, so deep that it is {norm(deep):.0e}", deep)

    small = random_graph(10**6)
    rng = np.random.default_rng(1)
    X, dense = rng.normal(size=(256, INPUTS)), rng.normal(size=(len(small.nodes), 256))
    matrix = small.symbol(1)
    compare(
        "Evaluation, a million edges, 256 rows",
        lambda: small(X),
        "sparse-dense product",
        lambda: matrix @ dense,
    )


def growth(edges):
    arrays, roles = random_arrays(edges, shuffled=True)
    made = []

    def build():
        start = time.perf_counter()
        graph = Graph.from_arrays(*arrays, **roles)
        norm(graph)
        made.extend([graph, time.perf_counter() - start])

    memory = peak_memory(build)
    graph, building = made
    (sweep,) = medians(lambda: norm(graph), repeats=3)
    times = (f"{duration(t)}, {t / edges * 1e9:.1f} ns an edge" for t in (building, sweep))
    print(markdown(f"{edges:,}", *times, f"{memory / edges:.0f} bytes an edge"), flush=True)


def scaling():
    norm(random_graph(10**4, shuffled=True))  # load the sorting kernel
    print_header("Edges, nodes shuffled", "Building and first norm", "Norm", "Peak extra memory")
    for count in 10**6, 10**7, 10**8:
        growth(count)
