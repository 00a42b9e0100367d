"""The time that the schedule follows: that of the steps, without stalls."""

import math
import time
from collections import deque
from heapq import nlargest
from statistics import median_low
from typing import Any

import torch

# A step is a stall if it takes this many times as long as the third slowest of the recent ones.
# Pauses that keep coming, as from a slow loader, are thus part of the pace.
STALL_FACTOR, RECENT_STEPS = 5, 64
HARMLESS_SHARE = 0.005  # of the run: a pause this short, as for a checkpoint, skips nothing
HARMFUL_SHARE = 0.05  # and one this long is a stall however often it comes
STEPS_AHEAD = 2  # queued on a GPU: it never idles, and the host's clock still tells its time


class Clock:
    """Compiling, a slow disk or a suspended job makes a run end later, and costs no steps."""

    def __init__(self, device: torch.device, run_seconds: float) -> None:
        self._device_module = torch.get_device_module(device)
        self._harmless = HARMLESS_SHARE * run_seconds
        self._harmful = HARMFUL_SHARE * run_seconds or math.inf
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)
        self._queued: deque[Any] = deque()
        self._last = time.monotonic()

    def tick(self) -> float:
        """After each step: the seconds that it counts for. The first is mostly start-up."""
        self._queued.append(self._device_module.Event())
        self._queued[-1].record()
        if len(self._queued) > STEPS_AHEAD:
            self._queued.popleft().synchronize()
        began, self._last = self._last, time.monotonic()
        self._recent.append(taken := self._last - began)
        usual = median_low(self._recent) if len(self._recent) > 2 else 0
        slow = nlargest(3, self._recent)[-1] if len(self._recent) > 1 else 0
        longest = max(self._harmless, STALL_FACTOR * usual, min(STALL_FACTOR * slow, self._harmful))
        return taken if taken <= longest else usual
