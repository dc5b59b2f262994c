"""Adam followed by a soft threshold, which gives the path penalty exact zeros."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from dagnorm.errors import DagnormError

if TYPE_CHECKING:
    from dagnorm.optim.penalty import PathPenalty

# Adam's other options, which a group may carry, with the values that switch them off.
_OFF: dict[str, Any] = {
    "weight_decay": 0,
    "decoupled_weight_decay": False,
    "maximize": False,
    "amsgrad": False,
}
_MOMENTS = {"step", "exp_avg", "exp_avg_sq"}


def proximal_step(
    weight: Tensor,
    gradient: Tensor,
    threshold: Tensor | None,
    state: dict[str, Any],
    *,
    strength: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    amsgrad: bool = False,
) -> None:
    """Update ``weight`` and its ``state``, which starts empty, in place.

    With Adam's corrected moments m and v and the step size ``η = lr / (√v + ε)``, this is
    ``w ← soft(w − η m, η · strength · threshold)``: the proximal map in Adam's own metric, so
    its fixed points are the stationary points of the penalised objective.
    """
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.lerp_(gradient, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
    if amsgrad:
        square = state["max_exp_avg_sq"] = square.maximum(state.get("max_exp_avg_sq", square))
    correction = math.sqrt(1 - betas[1] ** state["step"])
    scale = square.sqrt().add_(eps * correction)
    weight.addcdiv_(mean, scale, value=-lr * correction / (1 - betas[0] ** state["step"]))
    if threshold is not None and lr * strength > 0:
        reach = torch.div(threshold, scale, out=scale).mul_(lr * correction * strength)
        weight.sub_(weight.clamp(-reach, reach))


class ProximalAdam(Optimizer):
    """Minimise ``loss + strength · penalty()``, with weights that become exactly zero.

    Call ``backward`` on the loss alone. Each step soft-thresholds every edge weight by
    ``∂penalty/∂|w|``. A parameter that shapes edges without being one, such as a batch-norm
    scale, gets the penalty's gradient instead. ``strength``, ``lr``, ``betas`` and ``eps`` can
    differ between parameter groups. A group may also set Adam's ``weight_decay``,
    ``decoupled_weight_decay``, ``amsgrad`` and ``maximize``, which negates the loss alone.
    """

    def __init__(
        self,
        params: ParamsT,
        penalty: PathPenalty,
        *,
        strength: float,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not hasattr(penalty, "thresholds"):
            raise DagnormError(
                f"penalty must be a PathPenalty, not {type(penalty).__name__}. "
                "Pass PathPenalty(model, example) itself, without calling it."
            )
        self.penalty = penalty
        super().__init__(params, {"strength": strength, "lr": lr, "betas": betas, "eps": eps})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "penalty": self.penalty}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = _OFF | self.defaults | param_group
        for name in ("strength", "lr", "weight_decay"):
            if not 0 <= group[name] < math.inf:
                raise DagnormError(f"{name} must be finite and at least 0, not {group[name]}.")
        if not group["eps"] > 0:
            raise DagnormError(f"eps must be above 0, not {group['eps']}.")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise DagnormError(f"betas must be two numbers in [0, 1), not {group['betas']}.")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume this optimiser, or Adam or AdamW, whose groups keep their present strength."""
        groups, states = state_dict["param_groups"], state_dict["state"].values()
        if not all({"betas", "eps"} <= group.keys() for group in groups) or any(
            state and state.keys() - {"max_exp_avg_sq"} != _MOMENTS for state in states
        ):
            raise DagnormError(
                "This is not the state of ProximalAdam, Adam or AdamW. Start a new optimiser."
            )
        strengths = [group["strength"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, strength in zip(self.param_groups, strengths, strict=True):
            group.setdefault("strength", strength)
        for state in filter(None, self.state.values()):
            state["step"] = int(state["step"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Like Adam, it skips parameters that have no gradient."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        active = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        thresholds, slopes = self._penalty_terms([p for p, g in active if g["strength"] > 0])
        for parameter, group in active:
            group, gradient = _OFF | group, parameter.grad.to_dense()
            if group["maximize"]:
                gradient = -gradient
            if group["decoupled_weight_decay"]:
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
            elif group["weight_decay"]:
                gradient = gradient.add(parameter, alpha=group["weight_decay"])
            if parameter in slopes:
                gradient = gradient.add(slopes[parameter], alpha=group["strength"])
            settings = {name: group[name] for name in ("strength", "lr", "betas", "eps", "amsgrad")}
            state = self.state[parameter]
            proximal_step(parameter, gradient, thresholds.get(parameter), state, **settings)
        return loss

    def _penalty_terms(
        self, penalised: list[Tensor]
    ) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        """Return the edge weights' thresholds, and the penalty's gradient for the others."""
        if not penalised:
            return {}, {}
        owned = set(self.penalty.model.parameters())
        if owned.isdisjoint(penalised):
            raise DagnormError(
                "None of the penalised parameters belongs to the penalty's model. Build the "
                "PathPenalty and the optimiser on the same model."
            )
        thresholds = self.penalty.thresholds()
        others = [p for p in penalised if p in owned and p not in thresholds and p.requires_grad]
        if not others:
            return thresholds, {}
        with torch.enable_grad():
            value = self.penalty()
        if not value.requires_grad:
            return thresholds, {}
        slopes = torch.autograd.grad(value, others, materialize_grads=True)
        return thresholds, dict(zip(others, slopes, strict=True))
