"""What happens after the last step: its cost is known beforehand, since --time includes it."""

from dataclasses import dataclass

from autoseg.device import Hardware
from autoseg.inference.folder import Model
from autoseg.inference.validation import estimate_seconds
from autoseg.progress import log
from autoseg.trainers.budget import Budget
from autoseg.trainers.roles import Roles, facts

# The most of --time that start-up takes, and that it takes with validation. More runs outside it.
START_SHARE, OUTSIDE_SHARE = 0.1, 0.25
LATE_SHARE = 0.05  # of --time; a run that will end later than this says so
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
    try_mirroring = mirrored - plain <= allowed and not model.card.stitches_only
    return Forecast(try_mirroring, mirrored if try_mirroring else plain)


def training_length(budget: Budget, start_up: float, validation: float) -> Budget:
    """What is left of `budget` for the steps, given the seconds before and after them."""
    if budget.seconds is None:
        return budget
    validation += SAVING_SECONDS
    counted = min(start_up, START_SHARE * budget.seconds) + validation
    counted = min(counted, OUTSIDE_SHARE * budget.seconds)
    if (late := start_up + validation - counted) > LATE_SHARE * budget.seconds:
        log.info(
            f"Starting took {start_up:.0f} s and validation will take about {validation:.0f} s. "
            f"So that training keeps its time, this ends about {late:.0f} s after --time {budget}."
        )
    return Budget(seconds=budget.seconds - counted)
