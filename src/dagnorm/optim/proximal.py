"""Adam followed by a soft threshold, which gives the path penalty exact zeros."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude
from dagnorm.optim.penalty import PathPenalty, input_mass, weights_before_batch_norm

# Adam's other options, which a group may carry, with the values that switch them off.
_ADAM_DEFAULTS: dict[str, Any] = {
    "weight_decay": 0,
    "decoupled_weight_decay": False,
    "maximize": False,
    "amsgrad": False,
}
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq"}
_OPTIONAL_STATE = {"max_exp_avg_sq", "pull_avg"}
_DOMINANT_PULL = 10  # the ratio to the loss's gradient from which the penalty alone moves a weight


def _update(
    weight: Tensor,
    gradient: Tensor,
    pull: Tensor | None,
    state: dict[str, Any],
    group: dict[str, Any],
    *,
    fading: bool,
    normalised: bool,
) -> None:
    """Update ``weight`` and its ``state`` in place. ``pull`` is ``strength · ∂penalty/∂|w|``.

    With Adam's corrected moments m and v and the step size ``η = lr / (√v + ε)``, this is
    ``w ← soft(w − η m, η · pull)``: the proximal map in Adam's own metric, so its fixed points
    are the stationary points of the penalised objective.

    ``fading`` says that the outputs now move less than the inputs do, and ``normalised`` that batch
    norm follows this weight's layer.
    """
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    (beta1, beta2), mean, square = group["betas"], state["exp_avg"], state["exp_avg_sq"]
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    if pull is not None:
        # The pull has momentum and counts in v, as it would with the penalty in the loss. From the
        # gradient alone, η would be huge for a model that fits well, and one step would erase it.
        pull = pull.clamp_(max=torch.finfo(pull.dtype).max ** 0.5 / 2)  # its square must fit
        square.addcmul_(pull, pull, value=1 - beta2)
        if "pull_avg" not in state:
            state["pull_avg"] = torch.zeros_like(weight)
        pull = state["pull_avg"].lerp_(pull, 1 - beta1) / (1 - beta1 ** state["step"])
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"] = square.maximum(state.get("max_exp_avg_sq", square))
    scale = square.div(1 - beta2 ** state["step"]).sqrt_().add_(group["eps"])
    if pull is not None:
        scale = scale.maximum(pull)  # v lags when the strength rises; no threshold exceeds lr
    weight.addcdiv_(mean, scale, value=-group["lr"] / (1 - beta1 ** state["step"]))
    if pull is not None:
        threshold = torch.div(pull, scale, out=scale)
        if fading:
            # As a model collapses, v still holds the larger pulls of earlier steps. The weights
            # would then stall just above zero, where no error is raised. So give the full
            # threshold lr to each weight on which the pull far exceeds the loss's gradient.
            threshold.masked_fill_(pull > _DOMINANT_PULL * gradient.abs().maximum(mean.abs()), 1)
        threshold.mul_(group["lr"])
        if normalised:
            # Batch norm undoes any scaling of a channel's weights, so the loss does not resist
            # until the last of them is gone. Keep the largest.
            largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
            threshold = threshold.minimum(largest / 2)
        weight.sub_(weight.clamp(-threshold, threshold))


class ProximalAdam(Optimizer):
    """Minimise ``loss + strength · penalty()``, with weights that become exactly zero.

    Call ``backward`` on the loss alone. Each step soft-thresholds every edge weight by
    ``∂penalty/∂|w|``. A parameter that shapes edges without being one, such as a batch-norm
    scale, gets the penalty's gradient instead. ``strength``, ``lr``, ``betas`` and ``eps`` can
    differ between parameter groups. A group may also set Adam's ``weight_decay``,
    ``decoupled_weight_decay``, ``amsgrad`` and ``maximize``, which negates the loss alone.

    For a classifier, use ``log=True`` in the penalty, and raise the strength from 0 to 0.05 over
    the first third of training. A step that leaves no path from an input to an output raises
    `DagnormError`.
    """

    _input_mass: Magnitude | None = None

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
        if not isinstance(penalty, PathPenalty):
            raise DagnormError(
                f"penalty must be a PathPenalty, not {type(penalty).__name__}. "
                "Pass PathPenalty(model, example) itself, without calling it."
            )
        self.penalty = penalty
        super().__init__(params, {"strength": strength, "lr": lr, "betas": betas, "eps": eps})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "penalty": self.penalty}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = _ADAM_DEFAULTS | self.defaults | param_group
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
        groups = state_dict["param_groups"]
        states = [state for state in state_dict["state"].values() if state]
        has_options = all({"betas", "eps"} <= group.keys() for group in groups)
        has_moments = all(state.keys() - _OPTIONAL_STATE == _ADAM_STATE for state in states)
        if not (has_options and has_moments):
            raise DagnormError(
                "This is not the state of ProximalAdam, Adam or AdamW. Start a new optimiser."
            )
        # In torch 2.6, Adam and AdamW save the same options.
        decaying = [g for g in groups if g.get("weight_decay") and "strength" not in g]
        if any("decoupled_weight_decay" not in group for group in decaying):
            raise DagnormError(
                "This state does not say how its weights decay. In each of its param_groups, set "
                "'decoupled_weight_decay' to True if it is from AdamW, or to False if from Adam."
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
        fading = bool(thresholds) and self._last_input_mass() < 1
        normalised = weights_before_batch_norm(self.penalty) if thresholds else set()
        for parameter, group in active:
            group = _ADAM_DEFAULTS | group
            gradient = parameter.grad.to_dense()
            if group["maximize"]:
                gradient = -gradient
            if group["decoupled_weight_decay"]:
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
            elif group["weight_decay"]:
                gradient = gradient.add(parameter, alpha=group["weight_decay"])
            if parameter in slopes:
                gradient = gradient.add(slopes[parameter], alpha=group["strength"])
            pull = None
            if parameter in thresholds and group["strength"] > 0:
                pull = thresholds[parameter] * group["strength"]
            _update(
                parameter,
                gradient,
                pull,
                self.state[parameter],
                group,
                fading=fading,
                normalised=parameter in normalised,
            )
        if any(p in thresholds and g["lr"] * g["strength"] > 0 for p, g in active):
            self._check_connected(max(self.state[p]["step"] for p, _ in active))
        return loss

    def _last_input_mass(self) -> Magnitude:
        """Return the mass of the paths from the inputs, as of the last step."""
        if self._input_mass is None:
            self._input_mass = input_mass(self.penalty)
        return self._input_mass

    def _check_connected(self, step: int) -> None:
        """Raise if the step just taken removed the last path from the inputs."""
        self._input_mass = input_mass(self.penalty)
        if not self._input_mass:
            strength = max(group["strength"] for group in self.param_groups)
            raise DagnormError(
                f"After step {step:,} no path is left from the input to the output, so the model "
                f"ignores its input. The strength {strength:g} is too high. Start again from "
                "earlier weights with a lower one, and raise it from 0 over the first third of the "
                "steps. Ramped up so, 0.05 suits most classifiers with PathPenalty(..., log=True)."
            )

    def _penalty_terms(
        self, penalised: list[Tensor]
    ) -> tuple[dict[nn.Parameter, Tensor], dict[Tensor, Tensor]]:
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
