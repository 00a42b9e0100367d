"""How long a run lasts: a wall-clock time or a number of steps."""

import re
from dataclasses import dataclass

from autoseg.errors import InputError
from autoseg.records import Record

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
MAX_STEPS, MAX_DAYS = 10**9, 365


@dataclass(frozen=True)
class Budget(Record):
    """Exactly one of the two is set."""

    seconds: float | None = None
    steps: int | None = None

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.steps else f"{self.seconds:g} s"


def read_budget(time: str | float | None, steps: int | None, default: Budget) -> Budget:
    if time is not None and steps is not None:
        raise InputError(f"Both --time {time} and --steps {steps} were given. Keep one.")
    if steps is not None:
        if not 1 <= steps <= MAX_STEPS:
            raise InputError(f"--steps is {steps}. Give from 1 to {MAX_STEPS:,}.")
        return Budget(steps=steps)
    if time is None:
        return default
    text = time if isinstance(time, str) else f"{time}s"
    match = re.fullmatch(r"(\d+\.?\d*)\s*([smhd])", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise InputError(f"--time is {time!r}. Give a length with its unit: 90s, 10m, 8h or 2d.")
    seconds = float(match[1]) * UNIT_SECONDS[match[2]]
    if seconds > MAX_DAYS * UNIT_SECONDS["d"]:
        raise InputError(f"--time is {time!r}. Give at most {MAX_DAYS}d.")
    return Budget(seconds=seconds)
