"""What other tools do better: CROWN's certified accuracy, and Torch-Pruning's smaller models."""

import contextlib
import copy
import io
import runpy
import timeit
from pathlib import Path

import timm
import torch
import torch_pruning
from harness import markdown, print_header
from pruning import photo_crops

import dagnorm as dn


@torch.no_grad()
def crown_margins(model, X, y, epsilon):
    """Bound each margin of a one-hidden-layer network from below, with lines round each ReLU."""
    first, _, last = model
    centre, reach = first(X), epsilon * first.weight.abs().sum(1)
    low, high = (centre - reach).clamp(max=0)[:, None], (centre + reach).clamp(min=0)[:, None]
    chord = high / (high - low + 1e-30)
    outer, offset = last.weight[y, None] - last.weight, last.bias[y, None] - last.bias
    slopes = outer * torch.where(outer > 0, (chord > 0.5).float(), chord)
    level = (slopes * centre[:, None] - outer.clamp(max=0) * chord * low).sum(2) + offset
    return level - epsilon * (slopes @ first.weight).abs().sum(2)


def against_crown():
    with contextlib.redirect_stdout(io.StringIO()):
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "robust_digits.py"))
    X, y, epsilon = example["X_new"], example["y_new"], example["EPSILON"]
    print_header("Digits MLP", "Right", "Certified by us", "By CROWN", "Survive an attack")
    for name, strength in ("With the penalty", 1.5e-4), ("Without it", 0):
        model = example["trained"](strength)
        right = (model(X).argmax(1) == y).numpy()
        ours = right & (dn.certified_radius(model, X) > epsilon)
        crown = ((crown_margins(model, X, y, epsilon) > 0).sum(1) == 9).numpy()
        shares = right, ours, crown, example["survives_attack"](model)
        print(markdown(name, *(f"{marks.mean():.1%}" for marks in shares)), flush=True)


def against_channel_pruning():
    dense, X = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), photo_crops()
    masked, narrow = copy.deepcopy(dense), copy.deepcopy(dense)
    torch_pruning.pruner.BasePruner(
        narrow,
        X[:1],
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.17,
        ignored_layers=[narrow.fc],
    ).step()
    sizes = [sum(p.numel() for p in model.parameters()) for model in (dense, narrow)]
    removed = 1 - sizes[1] / sizes[0]
    dn.prune(masked, X[:1], amount=removed)

    @torch.no_grad()
    def seconds(model):
        return min(timeit.repeat(lambda: model(X[:8]), number=1, repeat=7))

    print_header("ResNet-18", "Weights removed", "KL divergence", "Time, over the dense model's")
    for name, model in ("dagnorm", masked), ("Torch-Pruning", narrow):
        with torch.no_grad():
            before, after = dense(X).log_softmax(1), model(X).log_softmax(1)
        kl = (before.exp() * (before - after)).sum(1).mean()
        print(
            markdown(name, f"{removed:.0%}", f"{kl:.2g}", f"{seconds(model) / seconds(dense):.2f}")
        )
