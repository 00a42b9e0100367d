"""Self-configuring segmentation of CT and MR scans. Each name is imported when first used."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoseg.cli.demo import demo as demo
    from autoseg.errors import InputError as InputError
    from autoseg.evaluation.evaluate import evaluate as evaluate
    from autoseg.experiment_planning.converters.run import convert as convert
    from autoseg.experiment_planning.run import plan_and_preprocess as plan_and_preprocess
    from autoseg.inference.comparison import compare as compare
    from autoseg.inference.export import export as export
    from autoseg.inference.folder import load_model as load_model
    from autoseg.inference.predict import predict as predict
    from autoseg.inference.predictor import Predictor as Predictor
    from autoseg.trainers.reproduce import reproduce as reproduce
    from autoseg.trainers.run import train as train
    from autoseg.volumes.volume import Volume as Volume

__version__ = "0.1.0"

# torch reads this at its first allocation. Huge pages spare large tensors most page faults.
if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):  # noqa: PTH112
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_MODULES = {
    "demo": "cli.demo",
    "InputError": "errors",
    "evaluate": "evaluation.evaluate",
    "convert": "experiment_planning.converters.run",
    "plan_and_preprocess": "experiment_planning.run",
    "compare": "inference.comparison",
    "export": "inference.export",
    "load_model": "inference.folder",
    "predict": "inference.predict",
    "Predictor": "inference.predictor",
    "reproduce": "trainers.reproduce",
    "train": "trainers.run",
    "Volume": "volumes.volume",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:  # so that a type checker still reports a mistyped name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'autoseg' has no attribute {name!r}")
        return getattr(import_module(f"autoseg.{_MODULES[name]}"), name)
