"""Writing files so that none is ever seen half-made, and keeping two commands apart."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autoseg.errors import InputError

PARTIAL_PREFIX = ".partial-"
LOCK = ".lock"


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden name with the same ending, and rename it to `path` on success.

    `durable` also waits for the disk, for files that cost much to make again.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hashed, so that a name near the file system's length limit still has a temporary twin.
    twin = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{twin}{''.join(path.suffixes[-2:])}")
    with standing_in(partial, path):
        yield partial
        if durable:
            with partial.open("r+b") as stream:
                os.fsync(stream.fileno())
        partial.replace(path)


@contextmanager
def standing_in(partial: Path, path: Path) -> Iterator[None]:
    """Errors name `path`, which the user knows, in place of `partial`, which is gone afterwards."""
    try:
        yield
    except OSError as error:
        if error.filename is None or str(error.filename) == str(partial):
            error.filename = str(path)
        raise
    except InputError as error:
        error.args = (str(error).replace(str(partial), str(path)),)
        raise
    finally:
        with suppress(OSError):  # as on a read-only disk, where it would hide the first error
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold `folder` for this process, and clear what a killed one left half-written in it."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise InputError(
            f"Another autoseg command is working in {folder}. Wait for it to end, or stop it."
        ) from None
    try:
        for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
            partial.unlink(missing_ok=True)
        yield
        check_held(folder)
    finally:
        lock.release()


def check_held(folder: Path) -> None:
    """Within `locked`: writing on would make the folder again, with only a part of the results."""
    if not (folder / LOCK).exists():
        shown = next(part for part in (folder, *folder.parents) if part.name[:1] != ".")
        raise InputError(
            f"{shown} was moved or deleted while this command worked in it, so its results are "
            "incomplete. Put it back, and run the same command again."
        )
