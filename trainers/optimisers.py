"""Muon (Jordan et al. 2024) for convolutions, with Adam for everything else."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """torch's own Muon takes only 2D weights, and would need a second optimiser beside it."""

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
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            if weights:
                (self._muon if group["muon"] else self._adam)(weights, group)

    def _moment(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for p in weights:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "count" else torch.zeros_like(p)
        return [self.state[p][name] for p in weights]

    def _muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients: list[Any] = [p.grad for p in weights]
        velocities = self._moment(weights, "velocity")
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, velocities, group["momentum"])  # Nesterov
        torch._foreach_mul_(weights, 1 - group["lr"] * group["decay"])
        for p, direction in zip(weights, directions, strict=True):
            # In the channels-last order, so that flattening copies nothing.
            last = direction.movedim(1, -1)
            update = orthogonalise(last.flatten(1))
            # This scale gives the update AdamW's size, so that one rate serves both.
            scale = 0.2 * max(update.shape) ** 0.5
            p.add_(update.view(last.shape).movedim(-1, 1), alpha=-group["lr"] * scale)

    def _adam(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        adam(
            weights,
            [p.grad for p in weights if p.grad is not None],
            self._moment(weights, "mean"),
            self._moment(weights, "square"),
            [],
            self._moment(weights, "count"),
            fused=True,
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


def orthogonalise(matrix: Tensor, steps: int = 4) -> Tensor:
    """Push all singular values towards 1 by the Newton-Schulz iteration X <- (a + bG + cG²) X.

    It runs on the small G = X Xᵀ alone and touches the wide X once, which is several times cheaper.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, steps).T.contiguous()
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    total = gram
    for step in range(steps):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        total = factor @ total if step else factor
        if step < steps - 1:
            gram = factor @ gram @ factor
    return total @ matrix
