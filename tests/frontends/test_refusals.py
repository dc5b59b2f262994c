"""What capture refuses, how it says so, and that it leaves the model as it was."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from network_cases import Forward, lifted, scrambled
from torch import nn
from torch.nn import functional as F

import dagnorm as dn


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lifted(lambda x: x if x.sum() > 0 else -x), "branch"),
        (lifted(lambda x: x * x.max().item()), "leaves for Python"),
        (lifted(lambda x: x + torch.from_numpy(x.numpy() * 2)), "leaves for Python or NumPy"),
        (lifted(lambda x: x + torch.tensor(x.tolist())), "leaves for Python"),
        (lifted(lambda x: x[x > 0]), "leaves for Python|index"),
        (lifted(lambda x: torch.where(x > 1, x, 0.0)), "depends on the input"),
        (lifted(lambda x: x * x.mean(2, keepdim=True).sigmoid()), "gating"),
        (lifted(lambda x: F.scaled_dot_product_attention(x, x, x)), "attention"),
        (lifted(lambda x: x.softmax(1) * 2), "only at the very end"),
        (lifted(lambda x: F.dropout(x)), "random numbers"),
        (lifted(lambda x: x + torch.randn_like(x)), "random numbers"),
        (lifted(lambda x: x * random.random()), "disagrees"),
        (lifted(lambda x: x * np.random.rand()), "disagrees"),
        (lifted(lambda x: x - x.mean(0)), "mixes the rows"),
        (lifted(lambda x: x.long().float()), "not a float"),
        (nn.LayerNorm(4), "statistic of the input"),
        (nn.GroupNorm(2, 4), "statistic of the input"),
        (nn.BatchNorm1d(4, track_running_stats=False), "without running statistics"),
        (nn.GLU(), "gating"),
        (nn.LSTM(4, 2, batch_first=True), "gating|recurrent"),
    ],
)
def test_a_model_without_a_path_norm_is_refused_with_the_reason(model, reason):
    with pytest.raises(dn.UnsupportedModelError, match=f"(?i){reason}"):
        dn.capture(model, (4, 4))


def test_one_error_lists_every_offending_op_with_its_module():
    inner = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), lifted(torch.cos))
    with pytest.raises(dn.UnsupportedModelError) as error:
        dn.capture(nn.Sequential(nn.LayerNorm(4), inner, nn.GLU()), (4,))
    for place in "layer_norm in 0, 1.1", "cos in 1.2", "glu in 2":
        assert place in str(error.value)


@pytest.mark.parametrize(
    ("model", "example", "remedy"),
    [
        (nn.Linear(4, 2), (5,), "without the batch axis"),
        (nn.Linear(4, 2), (0,), "not an example input"),
        (nn.Linear(4, 2), "4", "not an example input"),
        (nn.Linear(4, 2), (2**20, 2**20), "past the limit"),
        (nn.Linear(4, 2, device="meta"), (4,), "Load weights first"),
        (nn.LazyLinear(2), (4,), "Run the lazy model once"),
        (nn.Embedding(4, 2), torch.zeros(1, 3, dtype=torch.long), "layers after it"),
        (nn.Linear(4, 2).state_dict(), (4,), "load a state dict into its model"),
        (lifted(lambda x: None), (4,), "Make it return tensors"),
    ],
)
def test_bad_arguments_get_a_remedy(model, example, remedy):
    with pytest.raises(dn.DagnormError, match=remedy):
        dn.capture(model, example)


def meddling(self, x):
    self.calls += 1
    self.steps.add_(1)
    self.history.append(x)
    torch.rand(3), random.random(), np.random.rand()
    return self.last(self.body(x))


def everything_about(model):
    modules = list(model.modules())
    return (
        [(m.training, list(vars(m)), [*m._forward_hooks, *m._forward_pre_hooks]) for m in modules],
        [(id(p), p.requires_grad, p._version, p.data_ptr()) for p in model.parameters()],
        (model.calls, len(model.history), random.getstate(), np.random.get_state()[1].tolist()),
        (torch.get_rng_state().tolist(), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("measure", [dn.weighted_path_norm, dn.saliency, dn.layer_masses])
@pytest.mark.parametrize("last", [nn.ReLU(), nn.LayerNorm(3), lifted(lambda x: x[9, 9])], ids=str)
def test_the_model_is_left_exactly_as_it_was_also_after_an_error(last, measure):
    layer = nn.utils.spectral_norm(nn.Linear(3, 3))
    body = scrambled(nn.Sequential(layer, nn.BatchNorm1d(3), nn.Dropout(), nn.BatchNorm1d(3)))
    body(torch.randn(4, 3)).sum().backward()
    body[3].eval().weight.requires_grad_(False)
    body[2].register_forward_hook(lambda *_: None)
    model = Forward(meddling, body=body, last=last, calls=0, history=[])
    model.register_buffer("steps", torch.zeros(()))
    tensors = copy.deepcopy([model.state_dict(), [p.grad for p in body.parameters()]])
    before = everything_about(model)
    works = isinstance(last, nn.ReLU)
    with contextlib.nullcontext() if works else pytest.raises(dn.DagnormError):
        measure(model, (3,))
    assert everything_about(model) == before
    now = [model.state_dict(), [p.grad for p in body.parameters()]]
    torch.testing.assert_close(now, tensors, rtol=0, atol=0)


def test_a_model_whose_weights_are_all_zero_is_said_to_be_unchecked():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU())
    nn.init.zeros_(model[0].weight)
    with pytest.warns(dn.DagnormWarning, match="the rest is unchecked"):
        dn.capture(model, (2,))
