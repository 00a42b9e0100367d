"""Muon (Jordan et al. 2024) for convolutions, with Adam for everything else."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """torch's own Muon takes only 2D weights, and would need a second optimiser beside it."""

    # A gradient scaler then leaves `found_inf` here, and does not wait for the GPU to read it.
    _step_supports_amp_scaling = True

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, decay: float, boost: float = 1
    ) -> None:
        """`boost` multiplies the rate of the parameters that go to Adam."""
        listed = list(parameters)
        groups = [
            {"params": [p for p in listed if _is_matrix(p)], "muon": True},
            {"params": [p for p in listed if not _is_matrix(p)], "muon": False, "lr": rate * boost},
        ]
        super().__init__(groups, {"lr": rate, "decay": decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """With a gradient scaler, call its `unscale_` first."""
        overflow = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            if weights:
                (self._muon if group["muon"] else self._adam)(weights, group, overflow)

    def _moment(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for p in weights:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "count" else torch.zeros_like(p)
        return [self.state[p][name] for p in weights]

    def _muon(self, weights: list[Tensor], group: dict[str, Any], overflow: Tensor | None) -> None:
        gradients: list[Any] = [p.grad for p in weights]
        velocities, rate = self._moment(weights, "velocity"), group["lr"]
        if overflow is not None:  # such a step changes nothing
            skip = overflow > 0
            gradients = [v.where(skip, g) for v, g in zip(velocities, gradients, strict=True)]
            rate = rate * ~skip
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, velocities, group["momentum"])  # Nesterov
        # In the channels-last order, so that flattening copies nothing.
        lasts = [direction.movedim(1, -1) for direction in directions]
        updates = orthogonalise([last.flatten(1) for last in lasts])
        # This scale gives the update AdamW's size, so that one rate serves both.
        torch._foreach_mul_(updates, [0.2 * max(update.shape) ** 0.5 for update in updates])
        torch._foreach_mul_(updates, rate)
        torch._foreach_mul_(weights, 1 - rate * group["decay"])
        shaped = [u.view(last.shape).movedim(-1, 1) for u, last in zip(updates, lasts, strict=True)]
        torch._foreach_sub_(weights, shaped)

    def _adam(self, weights: list[Tensor], group: dict[str, Any], overflow: Tensor | None) -> None:
        adam(
            weights,
            [p.grad for p in weights if p.grad is not None],
            self._moment(weights, "mean"),
            self._moment(weights, "square"),
            [],
            self._moment(weights, "count"),
            fused=True,
            found_inf=overflow,
            amsgrad=False,
            beta1=group["momentum"],
            beta2=0.99,
            lr=group["lr"],
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )


def _is_matrix(p: Tensor) -> bool:
    """Stems, norms and heads for few classes are too thin for their directions to be evened."""
    return p.ndim > 2 and min(p.shape[:2]) >= 8


def orthogonalise(matrices: Sequence[Tensor], steps: int = 4) -> list[Tensor]:
    """Push all singular values towards 1 by the Newton-Schulz iteration X <- (a + bG + cG²) X.

    It runs on the small G = X Xᵀ alone and touches the wide X once, which is several times cheaper.
    Matrices whose G are of one size share their kernels.
    """
    results = list(matrices)
    for size in {min(matrix.shape) for matrix in matrices}:
        alike = {i: x for i, x in enumerate(matrices) if min(x.shape) == size}
        grams = torch.stack([x @ x.T if len(x) == size else x.T @ x for x in alike.values()])
        for (index, x), factor in zip(alike.items(), _whitening(grams, steps), strict=True):
            results[index] = factor @ x if len(x) == size else x @ factor.T
    return results


def _whitening(grams: Tensor, steps: int) -> Tensor:
    """The product of the iteration's factors, for X scaled to a norm of 1."""
    a, b, c = NEWTON_SCHULZ
    squared_norms = grams.diagonal(0, 1, 2).sum(1).add_(1e-24)[:, None, None]
    total = grams = grams / squared_norms
    for step in range(steps):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        total = factor @ total if step else factor
        if step < steps - 1:
            grams = factor @ grams @ factor
    return total * squared_norms.rsqrt()
