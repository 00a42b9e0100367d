"""A bar on a terminal, and plain lines in a log file."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
log = logging.getLogger("autoseg")
LINE_EVERY_S = 15


class Progress:
    """Shows the share done and the time left. Silent unless the `autoseg` logger shows INFO."""

    def __init__(self, title: str, done: float = 0.0) -> None:
        self.title, self.first = title, done
        self.began = self.shown = time.monotonic()
        self.bar = tqdm(
            desc=title,
            total=100,
            initial=int(100 * done),
            leave=False,
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
        )

    def update(self, done: float, note: str = "") -> None:
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(min(100.0, 100 * done) - self.bar.n)
        elif now - self.shown > LINE_EVERY_S and done > self.first:
            self.shown = now
            left = max(0.0, (now - self.began) * (1 - done) / (done - self.first))
            log.info(f"{self.title} {done:.0%}, {tqdm.format_interval(left)} left {note}".strip())

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with Progress(title) as progress:
        for count, item in enumerate(items, 1):
            yield item
            progress.update(count / total, f"{count}/{total}")
