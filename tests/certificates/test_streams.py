import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils import data

from dagnorm import DagnormError
from dagnorm.certificates import certify, collect, conclude
from dagnorm.graph import Graph

pytestmark = pytest.mark.filterwarnings("error::dagnorm.DagnormWarning")

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (40_000, 2))
Y = RNG.uniform(0, 1, 40_000)
ROWS = data.TensorDataset(torch.tensor(X[:100]), torch.tensor(Y[:100]))
WEIGHTED = data.WeightedRandomSampler(np.arange(100.0) + 1, 50, replacement=False)


class Backwards(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(100))


class Picky(data.SequentialSampler):
    def __iter__(self):
        return iter(np.flatnonzero(Y[:100] < 0.5).tolist())


class Stream(data.IterableDataset):
    def __init__(self, divided):
        self.divided = divided

    def __iter__(self):
        worker = data.get_worker_info()
        part = slice(worker.id, 100, worker.num_workers) if self.divided else slice(100)
        return zip(X[part], Y[part], strict=True)


def first_column(rows):
    return rows[:, 0]


def graph(outputs, weight=0.7):
    edges = [(k, f"y{k}", weight, "param") for k in range(2)]
    return Graph.from_edges(edges, inputs=[0, 1], outputs=["y0", "y1"][:outputs])


@pytest.mark.parametrize("sample", ["holdout", "training"])
@pytest.mark.parametrize(("outputs", "labels"), [(1, Y), (2, X.argmax(axis=1))])
def test_shards_merge_into_the_same_certificate_in_any_order(sample, outputs, labels):
    settings = {"sample": sample, "x_range": (-0.9, 1)}
    whole = certify(graph(outputs), X, labels, **settings)
    parts = np.split(RNG.permutation(len(X)), [1, 20, 17_000])
    shards = [collect(graph(outputs), X[part], labels[part], **settings) for part in parts]
    shards = [pickle.loads(pickle.dumps(shard)) for shard in shards]
    assert conclude(sum(shards)) == whole == conclude(sum(reversed(shards)))
    assert len(pickle.dumps(sum(shards))) < 20_000


def test_whether_the_task_is_ambiguous_is_judged_on_all_shards():
    binary = collect(first_column, X[:2], [0, 1], sample="holdout")
    assert conclude(binary + collect(first_column, X[2:4], [0.5, 1], sample="holdout")).n == 4
    with pytest.raises(DagnormError, match="task="):
        conclude(binary)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": graph(1, 0.8)}, "weights"),
        ({"sample": "training"}, "sample"),
        ({"y_range": (0, 2)}, "y_range"),
        ({"x_range": (0, 2)}, "x_range"),
        ({"X": X[:50], "y": Y[:50]}, "twice"),
        ({"X": X[99::-1], "y": Y[99::-1]}, "twice"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(change, message):
    arguments = {"model": graph(1), "X": X[100:200], "y": Y[100:200], "sample": "holdout"}
    with pytest.raises(DagnormError, match=message):
        collect(graph(1), X[:100], Y[:100], sample="holdout") + collect(**arguments | change)


def test_shards_tell_modules_apart_by_their_weights():
    one, other = (torch.nn.Linear(2, 1) for _ in range(2))
    shard = collect(one, X[:50], Y[:50], sample="holdout")
    assert (shard + collect(one, X[50:99], Y[50:99], sample="holdout")).n == 99
    with pytest.raises(DagnormError, match="weights"):
        shard + collect(other, X[50:99], Y[50:99], sample="holdout")


def test_memory_does_not_grow_with_the_rows():
    def peak(batches):
        rng = np.random.default_rng(0)
        stream = ((rng.random((5000, 2)), rng.random(5000)) for _ in range(batches))
        tracemalloc.start()
        try:
            assert certify(first_column, stream, sample="holdout").n == 5000 * batches
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < 1.2 * peak(20)


def test_a_long_sum_of_float32_losses_keeps_its_digits():
    rows, prediction = 3_000_000, np.float32(0.1)
    inputs, labels = np.broadcast_to(prediction, (rows, 1)), np.broadcast_to(0.75, rows)
    cert = certify(first_column, inputs, labels, sample="holdout")
    exact = (Fraction(float(prediction)) - Fraction(3, 4)) ** 2 / 2
    assert cert.empirical_risk == pytest.approx(float(exact), rel=1e-15, abs=0)
    assert cert.bounds["bernstein"].terms["empirical"] >= exact


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7},
        {"batch_size": 1, "shuffle": True},
        {"batch_size": 10, "drop_last": True},
        {"batch_size": 8, "sampler": data.SubsetRandomSampler(range(100))},
        {"sampler": Backwards(ROWS)},
        {"batch_sampler": [list(range(60)), list(range(60, 100))]},
        {"batch_size": None, "sampler": data.BatchSampler(range(100), 30, False)},
    ],
)
def test_a_loader_that_visits_each_row_once_equals_the_arrays(options):
    expected = certify(first_column, X[:100], Y[:100], sample="holdout")
    assert certify(first_column, data.DataLoader(ROWS, **options), sample="holdout") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.RandomSampler(ROWS, replacement=True)}, "with replacement"),
        ({"sampler": data.RandomSampler(ROWS, num_samples=300)}, "more than once"),
        ({"sampler": data.WeightedRandomSampler([1.0] * 100, 50, False)}, "weights its rows"),
        ({"sampler": data.DistributedSampler(ROWS, num_replicas=3, rank=0)}, "pads"),
        ({"sampler": data.SubsetRandomSampler([1, 2, 1])}, "twice"),
        ({"batch_sampler": [[0, 1], [2, 0]]}, "twice"),
        ({"dataset": data.Subset(ROWS, torch.tensor([5, 6, 5]))}, "twice"),
        ({"dataset": data.ConcatDataset([ROWS, ROWS]), "shuffle": True}, "to itself"),
        ({"dataset": data.Subset(ROWS, range(60)) + data.Subset(ROWS, range(50, 100))}, "itself"),
        ({"batch_size": None, "sampler": data.BatchSampler(WEIGHTED, 8, False)}, "weights"),
        ({"batch_sampler": data.BatchSampler(WEIGHTED, 8, False)}, "weights"),
        ({"sampler": Picky(ROWS)}, "Picky that leaves rows out"),
        ({"sampler": iter(range(100))}, "cannot be looked at"),
    ],
)
def test_a_loader_that_repeats_or_weights_rows_is_refused(options, message):
    with pytest.raises(DagnormError, match=message):
        certify(first_column, data.DataLoader(**{"dataset": ROWS} | options), sample="holdout")


@pytest.mark.parametrize("divided", [False, True])
def test_a_stream_with_several_workers_counts_each_row_once(divided):
    loader = data.DataLoader(Stream(divided), 8, num_workers=2)
    expected = certify(first_column, X[:100], Y[:100], sample="holdout")
    assert certify(first_column, loader, sample="holdout") == expected
    assert loader.num_workers == 2


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": ROWS, "batch_size": 32, "drop_last": True},
        {"dataset": ROWS, "batch_sampler": data.BatchSampler(range(100), 64, True)},
        {"dataset": ROWS, "batch_size": None, "sampler": data.BatchSampler(range(100), 64, True)},
        {"dataset": Stream(False), "batch_size": 32, "drop_last": True},
    ],
)
def test_a_last_batch_that_the_loader_would_drop_is_counted(options):
    loader = data.DataLoader(**options)
    assert certify(first_column, loader, sample="holdout").n == 100
    assert sum(len(labels) for _, labels in loader) < 100


def test_a_stream_may_fill_the_same_arrays_again():
    def stream(inputs=np.zeros((100, 2)), labels=np.zeros(100)):  # noqa: B008
        for at in range(0, 1000, 100):
            inputs[:], labels[:] = X[at : at + 100], Y[at : at + 100]
            yield inputs, labels

    for model in first_column, graph(1):
        expected = certify(model, X[:1000], Y[:1000], sample="holdout")
        assert certify(model, stream(), sample="holdout") == expected


def test_streams_that_draw_from_the_global_random_state_get_fresh_rows():
    def stream():
        yield torch.rand(50, 2), torch.rand(50)

    model = torch.nn.Linear(2, 1)
    assert sum(collect(model, stream(), sample="holdout") for _ in range(2)).n == 100
