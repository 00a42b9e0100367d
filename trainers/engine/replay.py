"""A training step recorded once as a CUDA graph, and then launched with a single call.

A step is hundreds of short kernels, which Python would launch more slowly than a GPU runs them.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Results = dict[str, Tensor]


class Replay:
    """Between calls of one `kind`, only the values in the input tensors may change."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # the default one cannot be recorded
        self._kind: Hashable = object()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._results: Results = {}

    def __call__(
        self, kind: Hashable, work: Callable[..., Results], inputs: Sequence[Tensor]
    ) -> Results:
        if kind != self._kind:
            return self._rehearse(kind, work, inputs)
        for held, new in zip(self._inputs, inputs, strict=True):
            held.copy_(new)
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            # A loader's thread goes on pinning memory meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._results = work(*self._inputs)
            self._graph = graph
        self._graph.replay()
        return {name: value.clone() for name, value in self._results.items()}

    def _rehearse(
        self, kind: Hashable, work: Callable[..., Results], inputs: Sequence[Tensor]
    ) -> Results:
        """A first step chooses kernels and makes the optimiser's state, so it is not recorded."""
        self._graph, self._results = None, {}
        self._inputs = [values.clone() for values in inputs]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = work(*self._inputs)
        self._stream.synchronize()
        self._kind = kind
        return results
