"""The one exception that users are meant to see."""

from collections.abc import Sequence


class InputError(Exception):
    """A fault that the user can mend. The message names the file, the cause and the next step."""


def raise_faults(faults: Sequence[str]) -> None:
    """Raise all faults as one error, so that one run shows everything there is to mend."""
    if len(faults) == 1:
        raise InputError(faults[0])
    if faults:
        raise InputError(f"{len(faults)} faults:\n" + "\n".join(f"- {f}" for f in faults))
