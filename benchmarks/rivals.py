"""Certified accuracy beside CROWN's."""

import contextlib
import io
import runpy
from pathlib import Path

import torch
from harness import markdown, print_header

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
