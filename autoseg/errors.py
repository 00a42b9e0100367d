"""The one exception that users are meant to see."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class InputError(Exception):
    """A fault that the user can mend. The message names the file, the cause and the next step."""


def raise_faults(faults: Sequence[str]) -> None:
    """Raise all faults as one error, so that one run shows everything there is to mend."""
    if len(faults) == 1:
        raise InputError(faults[0])
    if faults:
        raise InputError(f"{len(faults)} faults:\n" + "\n".join(f"- {f}" for f in faults))


def lacks_host_memory(error: Exception) -> bool:
    """Torch, a new thread and a library that is being loaded each say so in their own way."""
    said = ("DefaultCPUAllocator", "can't start new thread", "failed to map segment")
    return isinstance(error, MemoryError) or any(text in str(error) for text in said)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a library that is installed only on request."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. In autoseg's source folder, run: "
            f"pip install -e '.[{extra}]'"
        ) from None
