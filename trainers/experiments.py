"""The format of experiments.json: the methods, and the tables that list them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from autoseg.errors import InputError
from autoseg.evaluation.scores import METRICS
from autoseg.records import Record, read_record

PAPERS = Path(__file__).with_name("experiments.json")


@dataclass(frozen=True, kw_only=True)
class Method(Record):
    trainer: str
    configuration: str = "3d"
    name: str | None = None  # keeps a variant's run folder apart
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Experiment(Record):
    title: str
    methods: Annotated[tuple[str, ...], Field(min_length=1)]
    metrics: tuple[str, ...] = tuple(METRICS)
    scored_on: Literal["validation", "test", "other"] = "validation"  # other: both ways round
    preset: str | None = None
    other_preset: str | None = None


@dataclass(frozen=True, kw_only=True)
class Experiments(Record):
    format_version: Literal[1] = 1
    methods: dict[str, Method]
    tables: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Experiment]  # keys name folders

    def __post_init__(self) -> None:
        for key, table in self.tables.items():
            for named, known in ((table.methods, self.methods), (table.metrics, METRICS)):
                if unknown := [name for name in named if name not in known]:
                    raise ValueError(f'"{key}" names {unknown}, which are not in {list(known)}')


def read_experiment(table: str, path: Path) -> tuple[Experiment, dict[str, Method]]:
    """One table, and its methods by title."""
    experiments = read_record(Experiments, path)
    if table not in experiments.tables:
        raise InputError(
            f"There is no table {table!r}. Choose from: {', '.join(experiments.tables)}."
        )
    experiment = experiments.tables[table]
    return experiment, {title: experiments.methods[title] for title in experiment.methods}
