"""Building a network around weights that a stranger may have written."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autoseg.errors import InputError
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.registry import MODULES, build_network, sketch_network

CALLS_A_TENSOR = 200  # of torch functions while building; real networks make about five
INITIALISERS = ("normal_", "uniform_", "kaiming_normal_", "kaiming_uniform_", "trunc_normal_")


class Sketching(TorchFunctionMode):
    """Skips the slow drawing of weights that will be replaced, and ends an endless construction."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.calls_left = CALLS_A_TENSOR * (tensors + 1)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls_left -= 1
        # Leaving no_grad is a call too, and refusing it would turn gradients off for good.
        if self.calls_left < 0 and func is not torch._C._set_grad_enabled:
            raise ValueError("it has far more layers than there are weights")
        if getattr(func, "__name__", "") in INITIALISERS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def restore_network(spec: NetworkSpec, state: dict[str, Tensor], source: Path) -> Network:
    """No memory is asked for until the network is known to be just as large as `state`."""
    # A plug-in may draw tensors that are not among its weights.
    quickly = Sketching if spec.name in MODULES else nullcontext
    try:
        with quickly(len(state)):
            sketch = sketch_network(spec)
    except InputError as error:
        raise InputError(f"{source.parent}: {error}") from None
    _check_shapes(sketch.state_dict(), state, source)
    with quickly(len(state)):
        network = build_network(spec)
    network.load_state_dict(state)
    return network.eval()


def _check_shapes(needed: dict[str, Tensor], found: dict[str, Tensor], source: Path) -> None:
    for name in sorted(needed.keys() | found.keys()):
        wanted, stored = (
            tuple(side[name].shape) if name in side else "absent" for side in (needed, found)
        )
        if wanted != stored:
            raise InputError(
                f'{source} does not fit the network that its folder describes: "{name}" is '
                f"{stored} in the file and {wanted} in the network. Get an intact copy."
            )
