"""Pruning without retraining, beside magnitude pruning and Wanda: ResNets, transformers, MLPs."""

import copy
import re
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from harness import markdown, print_header
from sklearn.datasets import load_sample_images
from torch import nn

import dagnorm as dn

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import digit_models as digits

SEEDS, CROPS, SIDE = 5, 16, 224


def layers(model):
    """Return each layer with its weight as (outputs, inputs, ...), but no tied output layer."""
    tied = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    found = {}
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and module.weight not in tied:
            found[module] = module.weight.data
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer, stored transposed
            found[module] = module.weight.data.T
    return found


def per_layer(model, example, amount):
    for weight in layers(model).values():
        weight *= weight.abs() >= np.quantile(weight.abs().numpy(), amount)


def lamp(model, example, amount, *, balance=False):
    """Divide each squared weight by the sum of its layer's larger ones, and rank all together."""
    weights, scores = layers(model).values(), []
    for weight in weights:
        score = weight.double().numpy().reshape(*weight.shape[:2], -1) ** 2
        for axis in (0, 1) * 5 * balance:  # give each row and each column the same sum
            score /= score.sum((axis, 2), keepdims=True).clip(1e-300)
        score = score.flatten()
        order = np.argsort(score)[::-1]
        score[order] /= score[order].cumsum()
        scores.append(score)
    cut = np.quantile(np.concatenate(scores), amount)
    for weight, score in zip(weights, scores, strict=True):
        weight *= torch.from_numpy(score >= cut).view(weight.shape)


@torch.no_grad()
def wanda(model, example, amount):
    """In each row, rank by the weight times the norm of its input on the example's data.

    Each layer is pruned just before it runs, so it sees the pruned layers before it.
    """

    def prune(module, inputs):
        weight = weights[module]
        x = inputs[0].movedim(1 if isinstance(module, nn.Conv2d) else -1, 0).flatten(1)
        scores = (weight.abs() * x.norm(dim=1).view(-1, *[1] * (weight.ndim - 2))).flatten(1)
        ranks = scores.argsort(1).argsort(1)
        weight *= (ranks >= amount * ranks.shape[1]).view(weight.shape)

    weights = layers(model)
    hooks = [module.register_forward_pre_hook(prune) for module in weights]
    model(example) if torch.is_tensor(example) else model(**example)
    for hook in hooks:
        hook.remove()


METHODS = {
    "dagnorm": lambda model, example, amount: dn.prune(model, example, amount=amount),
    "Magnitude, by layer": per_layer,
    "LAMP": lamp,
    "Balanced LAMP": partial(lamp, balance=True),
    "Wanda (uses data)": wanda,
}


def pruned(model, method, example, amount):
    method(model := copy.deepcopy(model), example, amount)
    return model


def photo_crops(count=CROPS, seed=1):
    photos, rng = load_sample_images().images, np.random.default_rng(seed)
    corners = rng.integers(np.subtract(photos[0].shape[:2], SIDE), size=(count, 2))
    crops = [photos[i % 2][y : y + SIDE, x : x + SIDE] for i, (y, x) in enumerate(corners)]
    scaled = (np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(scaled).float().permute(0, 3, 1, 2)


def prose(name):
    """Return 8 rows of 128 tokens for Wanda and 24 others to test on, from Python's manual."""
    from transformers import AutoTokenizer

    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    plain = [p for p in dict.fromkeys(paragraphs) if len(p) > 300 and not re.search(r"[>=|+]", p)]
    texts = [" ".join(plain[i : i + 3]) for i in range(0, 96, 3)]
    tokenise = partial(
        AutoTokenizer.from_pretrained(name), truncation=True, max_length=128, return_tensors="pt"
    )
    return tokenise(texts[:8]), tokenise(texts[8:])


def resnet(name):
    """Return a model, data for Wanda, and a function that scores a pruned copy. Lower is better."""
    import timm

    dense, X = timm.create_model(name, pretrained=True).eval(), photo_crops()

    @torch.no_grad()
    def logs(model):
        return torch.cat([model(part) for part in X.split(4)]).log_softmax(1)

    before = logs(dense)
    return (
        dense,
        photo_crops(4, seed=2),
        lambda m: (before.exp() * (before - logs(m))).sum(1).mean(),
    )


def language_model(name):
    from transformers import AutoModelForCausalLM

    example, test = prose(name)

    @torch.no_grad()
    def perplexity(model):
        losses = [model(ids, labels=ids).loss for ids in test["input_ids"].split(4)]
        return torch.stack(losses).mean().exp()

    return AutoModelForCausalLM.from_pretrained(name), example, perplexity


def sentence_model(name):
    from transformers import AutoModel

    dense, (example, test) = AutoModel.from_pretrained(name), prose(name)

    @torch.no_grad()
    def embed(model):
        return model(**test).last_hidden_state.mean(1)

    before = embed(dense)
    return dense, example, lambda m: 1 - torch.cosine_similarity(before, embed(m)).mean()


CASES = {
    "resnet18.a1_in1k": resnet,
    "resnet50.a1_in1k": resnet,
    "distilbert/distilgpt2": language_model,
    "sentence-transformers/all-MiniLM-L6-v2": sentence_model,
}


def pretrained():
    print_header("Model", "Sparsity", *METHODS)
    for name, load in CASES.items():
        dense, example, score = load(name)
        print(markdown(name, "0%", *[f"{score(dense):.3g}"] * len(METHODS)))
        for amount in (0.1, 0.3) if load is resnet else (0.3, 0.5):
            scores = (score(pruned(dense, m, example, amount)) for m in METHODS.values())
            print(markdown(name, f"{amount:.0%}", *(f"{s:.3g}" for s in scores)), flush=True)


def rescaled(model):
    """Return the same function, with each hidden neuron scaled by a power of 2 from 1/16 to 16."""
    model = copy.deepcopy(model)
    for before, after in pairwise(model[1::2]):
        scale = 2.0 ** torch.randint(-4, 5, before.bias.shape)
        before.weight.data *= scale[:, None]
        before.bias.data *= scale
        after.weight.data /= scale
    return model


def small_mlps():
    models = [digits.trained(digits.mlp, 1200, seed) for seed in range(SEEDS)]
    print_header("Neurons", "Sparsity", *METHODS)
    groups = ("As trained", models, (0.5, 0.8, 0.9)), ("Rescaled", [*map(rescaled, models)], (0.8,))
    for name, group, amounts in groups:
        for amount in amounts:
            runs = [
                [digits.accuracy(pruned(model, method, digits.X, amount)) for model in group]
                for method in METHODS.values()
            ]
            print(markdown(name, f"{amount:.0%}", *(f"{np.mean(run):.3f}" for run in runs)))
