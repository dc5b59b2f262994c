"""The reports of ``dagnorm prune``: what was removed, and how far the outputs can move."""

from pathlib import Path
from typing import TYPE_CHECKING

from dagnorm._common.document import Document, Items, Picture, Table
from dagnorm.measure.norms import layer_masses
from dagnorm.pruning.files import Shrinkage
from dagnorm.pruning.masking import Pruning
from dagnorm.report.loaded import LoadedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def shrinking_document(
    model: LoadedModel, result: Shrinkage, output: Path, *, exact: bool
) -> Document:
    """``exact`` says that only channels without any effect were removed."""
    verdict = (
        f"The model has {result.parameters_after:,} of its {result.parameters_before:,} "
        "parameters left. "
    )
    if exact:
        verdict += "Its outputs are as they were."
    else:
        verdict += (
            "Nothing was retrained, so check it on data. The file is for inference only: for a "
            "model to fine-tune, call dagnorm.shrink in Python."
        )
    facts = [
        ("weights", model.weights),
        ("written to", output),
        ("load it with", f"torch.export.load({str(output)!r}).module()"),
    ]
    rows = [
        (name, " × ".join(map(str, before)), " × ".join(map(str, after)))
        for name, (before, after) in result.narrowed.items()
    ]
    narrowed = Table("What was narrowed", rows, ("weight", "before", "after"))
    return Document(f"Shrinking of {model.name}", verdict, [Table("", facts), narrowed])


def pruning_document(
    model: LoadedModel, result: Pruning, output: Path, x_range: tuple[float, float]
) -> Document:
    ranking = "within each layer" if result.allocation == "layers" else "by raw path mass"
    facts = [("weights", model.weights), ("ranked", ranking), ("written to", output)]
    conditions = [
        "Only the weights of linear ops and convolutions were cut, and nothing was retrained."
    ]
    if result.bounded and not result.opened:
        facts += [
            ("change in the outputs (ℓ1)", f"at most {result.output_change.rounded_up()}"),
            ("size of the outputs before (ℓ1)", f"at most {result.output_bound.rounded_up()}"),
            ("largest seen on random inputs", f"{result.output_seen:.4g}"),
        ]
        low, high = x_range
        conditions.append(
            f"The bounds hold for every input with entries in [{low:.15g}, {high:.15g}], in "
            "eval mode and in exact arithmetic."
        )
    rows, emptied = [], []
    for name, (kept, total) in result.weights.items():
        if total:
            rows.append((name, f"{kept:,}", f"{total:,}", f"{kept / total:.1%}"))
            if not kept:
                emptied.append(name)
    if emptied:
        conditions.append(f"Nothing is left of {', '.join(emptied)}. --exclude spares a layer.")

    def draw_masses() -> "Figure":
        from dagnorm.report import plots  # Matplotlib is imported only when a page is drawn

        return plots.layer_masses(layer_masses(model.network, base=1, x_range=x_range))

    picture = Picture("The mass after each layer of the pruned model.", draw_masses)
    blocks: list[Table | Items] = [
        Table("", facts),
        model.openings_table(),
        Table("What is left", rows, ("weight", "kept", "of", "share")),
        Items("Conditions", conditions),
    ]
    return Document(f"Pruning of {model.name}", _pruning_verdict(result), blocks, [picture])


def _pruning_verdict(result: Pruning) -> str:
    removed = (
        f"{result.removed:,} weights were removed, which leaves {result.sparsity:.1%} of the "
        "eligible ones at 0"
    )
    if result.opened:
        return (
            f"{removed}. They were ranked by the norm of the opened network, which gives no bound "
            "on the change, so check the pruned model on data."
        )
    if not result.bounded:
        return f"{removed}. No bound holds in half precision, so check the pruned model on data."
    verdict = f"{removed}, and the outputs move by at most {result.output_change.rounded_up()}."
    if result.vacuous:
        verdict += " That bound is vacuous, so check the pruned model on data."
    return verdict
