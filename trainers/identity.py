"""run.json: what makes a run that run, so that no other is resumed or overwritten by mistake."""

import reprlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autoseg.errors import InputError
from autoseg.inference.layout import CARD
from autoseg.records import Record, plain, read_record, write_json
from autoseg.trainers import checkpoint

FILE = "run.json"


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    format_version: Literal[1] = 1
    identity: dict[str, Any]
    flops: float  # see Task.flops


def stored_run(folder: Path, identity: dict[str, Any], overwrite: bool) -> RunRecord | None:
    """The run in `folder` if it is this one and is to be kept; None if training starts afresh."""
    if not ((folder / CARD).exists() or (folder / checkpoint.FILE).exists()):
        return None
    stored = read_record(RunRecord, folder / FILE) if (folder / FILE).exists() else None
    changes = _changes(stored.identity, plain(identity)) if stored else [f"it has no {FILE}"]
    if overwrite:
        # Only a stopped run is kept, since the same command must carry on where it was.
        return None if changes or not (folder / checkpoint.FILE).exists() else stored
    if changes:
        more = f"; and {len(changes) - 6} more" if len(changes) > 6 else ""
        raise InputError(
            f"{folder} holds another run: {'; '.join(changes[:6])}{more}. Undo the change to carry "
            "on with it, keep both with --name, or replace it with --overwrite."
        )
    return stored


def start_afresh(folder: Path, record: RunRecord) -> None:
    """The marks of a finished or a stopped run go first, so a kill leaves no mixture of two."""
    for name in (CARD, checkpoint.FILE):
        (folder / name).unlink(missing_ok=True)
    for name in ("validation", "test", "tensorboard", "previous_stage", "coarse"):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    for path in (*folder.glob("*.safetensors"), folder / "curves.png"):
        path.unlink(missing_ok=True)
    write_json(folder / FILE, record)


def _changes(old: Any, new: Any, key: str = "") -> list[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{key} was {reprlib.repr(old)}, now {reprlib.repr(new)}"]
    return [
        change
        for name in {**old, **new}
        for change in _changes(old.get(name), new.get(name), f"{key} {name}".strip())
    ]
