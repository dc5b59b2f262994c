"""A program that measures a model on an emulated device which, like Apple's MPS, has no float64.

Registering a device cannot be undone, so test_devices.py runs this in a process of its own.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import dagnorm as dn

_setup_privateuseone_for_python_backend("toy")
DEVICE = torch.device("toy", 0)
aten = torch.ops.aten
torch.Tensor.__repr__ = lambda tensor: "tensor"  # printing needs more than is emulated here
MEMORY = {}  # for each storage on the device, that storage and the CPU's which holds its values
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def to_device(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("This device has no float64.")
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), DEVICE, held.nbytes())
    MEMORY[storage._cdata] = storage, held
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, made, storage, *place)


def to_host(tensor):
    if tensor.is_cpu:
        return tensor
    _, held = MEMORY[tensor.untyped_storage()._cdata]
    host = torch.empty(0, dtype=tensor.dtype)
    return host.set_(held, tensor.storage_offset(), tensor.shape, tensor.stride())


def run(op, *args, **kwargs):
    """Run an operator on the CPU, by the rules of a real device."""
    if op.is_view:
        return op.redispatch(ON_CPU, *args, **kwargs)
    if op is aten._copy_from.default:
        to_host(args[1]).copy_(to_host(args[0]))
        return args[1]
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    if any(t.is_cpu and t.ndim for t in tensors):
        raise RuntimeError(f"{op} got tensors on two devices.")
    hosts = {id(t): to_host(t) for t in tensors}
    given = {id(hosts[id(t)]): t for t in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda t: hosts[id(t)], (args, kwargs))
    kwargs.pop("device", None)
    result = op(*args, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda t: given[id(t)] if id(t) in given else to_device(t), result
    )


everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(run, "PrivateUse1")
# PyTorch would build the last two from an op that resizes its output, which is not emulated.
for op in aten.convolution, aten.convolution_backward, aten.abs, aten.nan_to_num:
    some.impl(op.default, partial(run, op.default), "PrivateUse1")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(2, 3, 3, padding=1),
            nn.BatchNorm1d(3),
            nn.PReLU(3),
            nn.MaxPool1d(2),
            nn.AvgPool1d(2),
            nn.Flatten(),
        )
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))
        self.spread = nn.Parameter(torch.rand(6) + 1)

    def forward(self, x):
        return self.head((self.features(x) / self.spread).clamp(max=self.spread) + 1)


def measurements(model, x):
    net = dn.capture(model, x)
    penalty = dn.PathPenalty(net, log=True)
    yield net(x)
    yield float(dn.weighted_path_norm(net))
    yield float(dn.path_norm(net, q=2, dtype=torch.float32))
    yield [float(path.mass) for path in dn.heaviest_paths(net)]
    yield {name: share.cpu().float() for name, share in dn.saliency(net).items()}
    yield torch.autograd.grad(penalty(), list(model.parameters()))
    yield list(penalty.thresholds().values())
    yield float(dn.prune(net, amount=0.3, exclude=["head"]).output_change)


torch.manual_seed(0)
model, x = Model().eval(), torch.randn(4, 2, 8)
moved = copy.deepcopy(model).to(DEVICE)
for found, wanted in zip(measurements(moved, x.to(DEVICE)), measurements(model, x), strict=True):
    found = tree_map_only(torch.Tensor, torch.Tensor.cpu, found)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)
