"""Each shortcut against the plain sweep, which keeps every neuron and has no limit on range."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from network_cases import Dense, Forward, Residual, linear, norm_of, random_model, scrambled
from pytest import approx
from torch import nn

import dagnorm as dn
from dagnorm.network import contract, position_classes, readers, symbol, windows
from dagnorm.network.constants import evaluate
from dagnorm.network.core import current_dag
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule

pytestmark = pytest.mark.filterwarnings("ignore:The model's own output overflows")


def results(query, shares):
    total = query.total(keep=True)
    terms = [term for term in query.factors if term.factor in query.dag.weights]
    gains = query.weight_gains(terms, 1 / total if total else total, shares=shares)
    return total, {term.factor: gain.double() for term, gain in gains}


def assert_as_plain(dag, q=1, shares=False, faint=0.0, before=lambda: None):
    """Compare totals and gradients, and return the dtype that a float32 query ended in."""
    plain = MassQuery(dag, Rule("norm", 3, q), every_position=True)
    plain._quick_dtypes = []
    total, wanted = results(plain, shares)
    before()
    for single, tolerance in (False, 1e-11), (True, 1e-4):
        fast = MassQuery(dag, Rule("norm", 3, q), float32=single, total_only=True)
        ours, found = results(fast, shares)
        assert ours.log10 == approx(total.log10, abs=tolerance)
        assert found.keys() == wanted.keys()
        for weight, gain in wanted.items():
            atol = faint * gain.max().item()
            torch.testing.assert_close(found[weight], gain, rtol=tolerance, atol=atol)
    return fast._quick_dtypes[-1] if fast._quick_dtypes else None


@pytest.mark.parametrize("seed", range(60))
def test_every_shortcut_gives_the_plain_sweeps_values_and_gradients(seed, monkeypatch):
    model, shape = random_model(seed, largest=17)
    if seed % 3:  # an end that reads all positions alike, so that averaging applies
        model = model[:4].append(nn.Flatten(2)).append(nn.AdaptiveAvgPool1d(1))

    def force_shortcuts():
        monkeypatch.setattr(symbol, "_WORTH_AVERAGING", -math.inf)
        if seed % 4 == 0:  # work in small pieces, as on a huge layer
            for module in windows, readers, contract:
                monkeypatch.setattr(module, "ENTRIES_AT_ONCE", 500)
            monkeypatch.setattr(contract, "_BLOCK", 32)
            monkeypatch.setattr(position_classes, "_SMALL_TABLE", 0)

    dag = current_dag(dn.capture(model.float() if seed % 2 else model, shape))
    dtype = assert_as_plain(dag, 1 + (seed % 5 == 0), seed % 7 == 0, before=force_shortcuts)
    # Zeros may be underflows, so a layer that reads only padding is left to the plain sweep.
    assert dtype == (None if seed in (23, 41) else torch.float32)


@pytest.mark.parametrize("seed", range(30))
def test_wild_scales_and_dead_channels_never_cost_accuracy(seed):
    model, shape = random_model(seed, blocks=6)
    generator, bits = torch.manual_seed(seed), [10, 40, 100][seed % 3]
    for parameter in model.float().parameters():
        column = (len(parameter), *[1] * (parameter.ndim - 1))
        parameter.data *= 2.0 ** torch.randint(-bits, bits, column, generator=generator)
        parameter.data *= torch.rand(column, generator=generator) > 0.2
    assert_as_plain(current_dag(dn.capture(model, shape)), faint=2.0**-60)


def test_the_last_layers_before_a_global_pool_work_on_few_positions():
    layers = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(7)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))
    query = MassQuery(current_dag(dn.capture(model, (64, 20, 20))), Rule("norm"), total_only=True)
    products = [t.map for t in query.factors if isinstance(t.map, contract.Contract)]
    assert [product.target.matrix[0] for product in products] == [9, 25, 49, 81, 25, 9, 1, 1]
    assert float(query.total()) == approx(norm_of(model, (64, 20, 20)), rel=1e-12)


@pytest.mark.parametrize("block", [Dense, Residual])
def test_a_deep_model_whose_masses_span_more_than_float32_stays_in_it(block):
    def layer(i):
        width = 2 + 2 * i * (block is Dense)
        return block(nn.BatchNorm1d(width), nn.ReLU(), nn.Conv1d(width, 2, 3, padding=1))

    model = scrambled(nn.Sequential(*map(layer, range(40)))).eval()
    for own in model:
        own[2].weight.data *= 100
    query = MassQuery(current_dag(dn.capture(model, (2, 6))), Rule("norm", 3), float32=True)
    assert query.total().log10 == approx(math.log10(norm_of(model, (2, 6))), abs=1e-5)
    assert query.total().log10 > 100
    assert query._quick_dtypes[-1] == torch.float32


def test_a_faded_feature_that_is_amplified_again_still_counts():
    up = nn.Sequential(*(linear([2.0**60]) for _ in range(3)))
    last = [linear([1.0, 0.0], [0.0, 2.0**-60]) for _ in range(3)]
    model = Forward(
        lambda m, x: m.last(torch.cat([x, m.up(x)], 1)), up=up, last=nn.Sequential(*last)
    )
    assert dn.path_norm(model.float(), (1,), dtype=torch.float32) == 2


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (nn.AvgPool1d(2000, 1), 18001),
        (nn.MaxPool1d(2000, 1), 18001 * 2000),
        (nn.Conv1d(1, 1, 500, padding=250, bias=False), 20001 * 500 - 250 * 251),
        (nn.ConvTranspose1d(1, 1, 500, bias=False), 20000 * 500),
    ],
    ids=lambda it: type(it).__name__,
)
def test_a_long_kernel_needs_no_table_of_length_times_kernel(layer, wanted):
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    tracemalloc.start()
    norm = dn.path_norm(layer, (1, 20000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert float(norm) == approx(wanted)
    assert peak < 20000 * 500 * 8 / 3


def test_batch_norms_of_every_kind_are_worked_out_together():
    kinds = {}, {"eps": 0.5}, {"affine": False}, {}, {"eps": 0.5}
    model = nn.Sequential(*(nn.BatchNorm1d(3, **kind) for kind in kinds), nn.Flatten())
    dag = current_dag(dn.capture(scrambled(model.append(nn.BatchNorm1d(6))).eval(), (3, 2)))
    together, apart = dag.values(), evaluate(dag.program)
    torch.testing.assert_close([together[c] for c in apart], list(apart.values()))


def test_a_power_that_spreads_the_weights_too_far_is_refused():
    model = scrambled(nn.Linear(200, 200))
    assert dn.path_norm(model, (200,), q=100) > np.abs(model.weight.detach().numpy()).max()
    with pytest.raises(dn.DagnormError, match="smaller q"):
        dn.path_norm(model, (200,), q=1e5)


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.MaxPool1d(4)])
def test_a_base_whose_factor_overflows_is_named(layer):
    with pytest.raises(dn.DagnormError, match="Use a smaller base"):
        dn.weighted_path_norm(layer, (1, 4), base=1e308)
