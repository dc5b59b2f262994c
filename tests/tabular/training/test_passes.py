"""The NumPy network against PyTorch's module of the same architecture."""

import numpy as np
import pytest
import torch

import dagnorm as dn
from dagnorm.tabular.training.modules import as_module
from dagnorm.tabular.training.spec import ARCHITECTURES, NetworkSpec
from dagnorm.tabular.training.surgery import (
    embed_in_architecture,
    path_price,
    remove_dead_neurons,
    weighted_sum,
)
from dagnorm.tabular.training.weights import Weights

X = np.random.default_rng(0).uniform(-1, 1, (40, 5))


def random_network(architecture, seed=0, outputs=3, kept=1.0):
    spec, rng = NetworkSpec.plan(architecture, 5, 9, 3, outputs), np.random.default_rng(seed)
    return Weights(spec, rng.normal(size=spec.size) * (rng.random(spec.size) < kept))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
class TestEachArchitecture:
    def test_outputs_and_norms_are_the_modules(self, architecture):
        network = random_network(architecture)
        module = as_module(network)
        np.testing.assert_allclose(network.predict(X), module(torch.tensor(X)).detach(), atol=1e-12)
        assert network.norm(3) == pytest.approx(float(dn.weighted_path_norm(module)), rel=1e-12)
        assert network.input_masses(1).sum() == pytest.approx(float(dn.lipschitz_bound(module)))

    def test_the_gradient_and_the_thresholds_are_differences(self, architecture):
        network = random_network(architecture)

        def differences(function):
            steps = 1e-6 * np.eye(network.spec.size)
            ends = [[function(network.like(network.flat + s)) for s in (d, -d)] for d in steps]
            return -np.diff(ends)[:, 0] / 2e-6

        _, values, slopes, outputs = network.forward(X, lambda _, sums: sums > 0)
        found = network.gradient(values, network.backward(outputs, slopes))
        expected = differences(lambda one: (one.predict(X) ** 2).sum() / 2)
        np.testing.assert_allclose(found.flat, expected, rtol=1e-5, atol=1e-3)
        expected = np.abs(differences(lambda one: one.norm(3)))
        np.testing.assert_allclose(network.thresholds(3).flat, expected, rtol=1e-4)

    @pytest.mark.parametrize("seed", range(10))
    def test_removing_dead_neurons_keeps_the_function(self, architecture, seed):
        network = random_network(architecture, seed, outputs=1, kept=0.3)
        smaller = remove_dead_neurons(network)
        np.testing.assert_allclose(smaller.predict(X), network.predict(X), atol=1e-12)
        assert smaller.norm(3) <= network.norm(3) + 1e-9
        assert smaller.relus == sum(smaller.spec.widths) <= sum(network.spec.widths)
        np.testing.assert_allclose(
            as_module(smaller)(torch.tensor(X)).detach(), network.predict(X), atol=1e-12
        )

    def test_a_weighted_sum_is_one_network(self, architecture):
        first, second = random_network(architecture, 1), random_network(architecture, 2, kept=0.5)
        expected = 0.25 * first.predict(X) + 0.75 * second.predict(X)
        np.testing.assert_allclose(weighted_sum([first, second], [0.25, 0.75]).predict(X), expected)

    def test_a_two_layer_network_keeps_its_function_and_norm_when_laid_out(self, architecture):
        shallow = random_network("two_layer")
        shallow.pairs[-1][1][:] = 0
        spec = random_network(architecture).spec
        deep = embed_in_architecture(shallow, spec)
        np.testing.assert_allclose(deep.predict(X), shallow.predict(X), atol=1e-12)
        assert deep.norm(3) == pytest.approx(shallow.norm(3) * path_price(spec, 3))
        assert deep.spec.architecture == architecture
