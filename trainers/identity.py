"""run.json: what makes a run that run, so that no other is resumed or overwritten by mistake."""

import reprlib
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autoseg import ranks
from autoseg.device import SHORTEST_STEP, Hardware, Speed
from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Configuration
from autoseg.files import PARTIAL_PREFIX, file_digest
from autoseg.inference.layout import CARD, PREVIOUS_STAGE, WEIGHTS
from autoseg.records import Record, digest, plain, read_record, write_json
from autoseg.trainers.data import cascade
from autoseg.trainers.engine import checkpoint
from autoseg.trainers.request import Request
from autoseg.trainers.roles import Known, Roles
from autoseg.trainers.settings import Settings

FILE = "run.json"
# In a fold that --overwrite has begun anew, until that command ends. Or a stopped `cv --overwrite`
# would replace its own finished folds when it is run again.
REPLACED = ".replaced"
REPLACEMENT = "replacement"  # where --overwrite trains, inside a fold that holds a run
UNLABELLED = "unlabelled case"


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    format_version: Literal[1] = 1
    identity: dict[str, Any]
    flops: float  # with the next, Task.speed
    shortest_step: float = SHORTEST_STEP
    memory_gb: float | None = None  # what was free on the smallest GPU; None without one
    configuration: Configuration | None = None  # as sized at the start; version 0.1 stored none
    has_teacher: bool = True  # without one, the unlabelled cases are no part of the run

    @property
    def speed(self) -> Speed:
        return Speed(self.flops, self.shortest_step)


def new_record(identity: dict[str, Any], hardware: Hardware) -> RunRecord:
    """With the hardware that sizes the run, which keeps its shape if it resumes elsewhere."""
    speeds = ranks.gather(hardware.speed())
    # Steps that are shared between ranks are not replayed, so Python paces them.
    speed = speeds[0] if len(speeds) == 1 else Speed(sum(each.flops for each in speeds))
    memory_gb = min(ranks.gather(hardware.free_gpu_gb())) or None
    return RunRecord(identity=identity, **speed._asdict(), memory_gb=memory_gb)


def identify(request: Request, fold: str, roles: Roles) -> dict[str, Any]:
    """The keys are worded for the message that says what has changed."""
    plan, first_stage = request.planned.plan, request.first_stage(fold)
    parent, root = request.start_from, request.planned.workspace.root.resolve()
    if parent and parent.is_relative_to(root):
        parent = parent.relative_to(root)  # so that the workspace may move

    def contents(known: list[Known]) -> dict[str, str]:
        return {case.name: digest([facts.digest, facts.label_digest]) for case, facts in known}

    return {
        "length": str(request.budget),
        "--seed": request.seed,
        "--from": parent,
        "setting": request.settings.defining(),
        "plan": {
            "channels": {str(index): channel for index, channel in enumerate(plan.channels)},
            "labels": plan.labels,
            "transpose": plan.transpose,
            "mirror_axes": plan.mirror_axes,
            "preset": plan.preset,
            request.configuration: plan.configurations[request.configuration],
        },
        "first stage": first_stage and file_digest(first_stage / WEIGHTS),
        "training case": contents(roles.labelled),
        UNLABELLED: contents(roles.unlabelled),
        "validation case": contents(roles.validation),
    }


def holds_run(folder: Path) -> bool:
    """Whether there is work to lose: a model or a checkpoint."""
    return (folder / CARD).exists() or (folder / checkpoint.FILE).exists()


def stored_run(
    folder: Path,
    identity: dict[str, Any],
    has_teacher: Callable[[RunRecord], bool],
    overwrite: bool,
) -> RunRecord | None:
    """The run in `folder` if it is this one and is to be kept; None if training starts afresh.

    `has_teacher` says whether the run that is asked for has one, on the hardware of a record.
    """
    if not holds_run(folder):
        return None
    try:
        stored = read_record(RunRecord, folder / FILE)
    except (InputError, FileNotFoundError) as error:
        if overwrite:
            return None
        raise InputError(
            f"{folder} holds a run that cannot be told from others: {error} Restore its {FILE}, "
            "or replace the run with --overwrite."
        ) from None
    if not (stored.has_teacher or has_teacher(stored)):
        identity = identity | {UNLABELLED: stored.identity.get(UNLABELLED)}
    if stored.configuration is None and identity["setting"]["foreground"] is None:
        # Version 0.1 did not derive this share, and stored its default.
        identity = identity | {"setting": identity["setting"] | {"foreground": Settings.foreground}}
    changes = _changes(stored.identity, plain(identity))
    if overwrite:
        # Only a stopped run is kept, since the same command must carry on where it was.
        stopped = any((folder / name).exists() for name in (checkpoint.FILE, REPLACED))
        return stored if stopped and not changes else None
    if changes:
        more = f"; and {len(changes) - 6} more" if len(changes) > 6 else ""
        raise InputError(
            f"{folder} holds another run: {'; '.join(changes[:6])}{more}. Undo the change to carry "
            "on with it, keep both with --name, or replace it with --overwrite."
        )
    return stored


def stored_cases(folder: Path) -> tuple[list[str], list[str]]:
    """The cases that the run in `folder` trains on and validates on; none if there is no run."""
    try:
        stored = read_record(RunRecord, folder / FILE)
    except (InputError, FileNotFoundError):
        return [], []
    keys = "training case", UNLABELLED, "validation case"
    labelled, unlabelled, validation = (list(stored.identity.get(key, ())) for key in keys)
    return labelled + unlabelled * stored.has_teacher, validation


def start_afresh(folder: Path, record: RunRecord, overwrite: bool) -> None:
    _clear(folder)
    write_json(folder / FILE, record)
    if overwrite:
        (folder / REPLACED).touch()


def take_over(folder: Path) -> None:
    """Put a saved replacement in the old run's place. After a kill, this carries on."""
    new = folder / REPLACEMENT
    if not (new / CARD).exists():
        return
    if (new / FILE).exists():
        _clear(folder)
    for partial in new.glob(f"{PARTIAL_PREFIX}*"):
        partial.unlink()
    # The record goes first, to mark that the old run is cleared, and the card last.
    for path in sorted(new.iterdir(), key=lambda path: {FILE: 0, CARD: 2}.get(path.name, 1)):
        path.replace(folder / path.name)
    new.rmdir()


def _clear(folder: Path) -> None:
    """The marks of a finished or a stopped run go first, so a kill leaves no mixture of two."""
    for name in (CARD, checkpoint.FILE):
        (folder / name).unlink(missing_ok=True)
    for name in ("validation", "test", "tensorboard", PREVIOUS_STAGE, cascade.FOLDER):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    for path in (*folder.glob("*.safetensors"), folder / "curves.png"):
        path.unlink(missing_ok=True)


def end_command(folders: Iterable[Path]) -> None:
    """From here on, --overwrite replaces these folds again."""
    for folder in folders:
        (folder / REPLACED).unlink(missing_ok=True)


def _changes(old: Any, new: Any, key: str = "") -> list[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{key} was {reprlib.repr(old)}, now {reprlib.repr(new)}"]
    return [
        change
        for name in {**old, **new}
        for change in _changes(old.get(name), new.get(name), f"{key} {name}".strip())
    ]
