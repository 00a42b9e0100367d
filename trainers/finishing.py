"""What happens after the last step: its cost is known beforehand, since --time includes it."""

from dataclasses import dataclass

from autoseg.device import Hardware
from autoseg.inference.folder import Model
from autoseg.inference.validation import estimate_seconds
from autoseg.progress import log
from autoseg.trainers.budget import Budget
from autoseg.trainers.roles import Roles, facts

OUTSIDE_SHARE = 0.25  # caching and validation that take more of --time run outside it
MIRRORING_SHARE = 0.08  # of --time, the most that trying out mirroring may add
MIRRORING_SECONDS = 120  # the same, for a run of --steps
SAVING_SECONDS = 1.0  # the weights and the picture of the curves


@dataclass(frozen=True)
class Forecast:
    try_mirroring: bool
    seconds: float  # of validation and testing


def forecast(model: Model, roles: Roles, budget: Budget, hardware: Hardware) -> Forecast:
    held_out = facts([*roles.validation, *roles.test])
    if not held_out:
        return Forecast(False, 0.0)
    plain, mirrored = estimate_seconds(model, held_out, hardware)
    allowed = budget.seconds * MIRRORING_SHARE if budget.seconds else MIRRORING_SECONDS
    try_mirroring = mirrored - plain <= allowed
    return Forecast(try_mirroring, mirrored if try_mirroring else plain)


def training_length(budget: Budget, spent: float, caching: float, validation: float) -> Budget:
    """What is left of `budget` for the steps. `spent` includes `caching`; all are seconds."""
    if budget.seconds is None:
        return budget
    spent += SAVING_SECONDS
    if caching + validation > OUTSIDE_SHARE * budget.seconds:
        log.info(
            f"Caching took {caching:.0f} s and validation will take about {validation:.0f} s. "
            f"That is over a quarter of --time {budget}, so they run outside it."
        )
        spent -= caching + validation
    return Budget(seconds=max(budget.seconds - spent - validation, 1e-3))
