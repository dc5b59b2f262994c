"""The record of the networks that were trained at each λ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from dagnorm.tabular.training.weights import Weights

Criterion = Literal["validation", "certificate", "training"]


@dataclass(frozen=True)
class LambdaPath:
    """The networks along the path, from the largest λ to the smallest.

    Attributes:
        lam: Each λ of ``J = R_S + λ P/√n``.
        error: A risk (half the MSE on the unit scale, or the log loss), as ``criterion`` says.
        norm: The weighted path norm.
        size: The number of weights and biases that are not zero.
        chosen: The index of the λ that was kept.
        criterion: Whether ``error`` is cross-validated, an estimate of the compression bound,
            or the risk on the training rows.
    """

    lam: tuple[float, ...]
    error: tuple[float, ...]
    norm: tuple[float, ...]
    size: tuple[int, ...]
    chosen: int
    criterion: Criterion

    @classmethod
    def from_stages(
        cls,
        stages: Sequence[tuple[float, float, Sequence[Weights]]],
        chosen: int,
        by: Criterion,
        base: float,
    ) -> LambdaPath:
        """Take each stage's λ, error and networks. Their norms are averaged, their sizes added."""
        lam, error, members = zip(*stages, strict=True)
        norm = tuple(float(np.mean([one.norm(base) for one in networks])) for networks in members)
        size = tuple(
            sum(int(np.count_nonzero(one.flat)) for one in networks) for networks in members
        )
        return cls(lam, error, norm, size, chosen, by)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> LambdaPath:
        series: dict[str, Any] = {k: tuple(document[k]) for k in ("lam", "error", "norm", "size")}
        return cls(**document | series)
