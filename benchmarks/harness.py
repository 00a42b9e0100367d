"""Timing whole processes, and printing what was found."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autoseg.evaluation.tables import markdown_table
from autoseg.processes import usable_cores

SAMPLE_EVERY_S = 0.1
CORES = usable_cores()
Word = str | int | float | Path


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_gb: float | None = None  # resident, summed over the process tree
    largest_gb: float | None = None  # of its largest single process
    output: str = ""


@dataclass(frozen=True)
class Row:
    work: str
    ours: Measure
    peer: Measure | None = None
    target: str = ""
    note: str = ""


def add_options(parser: argparse.ArgumentParser, sections: Collection[str]) -> None:
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir(), "autoseg_benchmarks"),
        help="keeps what is not timed from run to run (default: %(default)s)",
    )


def machine() -> str:
    """A line that says what the figures were measured on."""
    import torch

    from autoseg.device import choose_hardware

    return (
        f"{CORES} {platform.machine()} cores with {torch.backends.cpu.get_cpu_capability()}, "
        f"torch {torch.__version__}, {choose_hardware('cpu')}"
    )


def autoseg(command: str, *arguments: Word) -> list[Word]:
    """The command line of autoseg_<command>, as installed beside this Python."""
    return [Path(sys.executable).with_name(f"autoseg_{command}"), *arguments]


def measure(
    command: Sequence[Word], environment: Mapping[str, Word] | None = None, cwd: Path | None = None
) -> Measure:
    """Run `command` to its end, from the start of Python. A failure ends the benchmark."""
    words = [str(word) for word in command]
    variables = os.environ | {key: str(value) for key, value in (environment or {}).items()}
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = psutil.Popen(words, env=variables, cwd=cwd, stdout=output, stderr=output)
        samples = []
        while process.returncode is None:
            samples.append(_resident_bytes(process))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(SAMPLE_EVERY_S)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise SystemExit(f"{' '.join(words)} failed with {process.returncode}:\n{text[-3000:]}")
    total, largest = (max(sizes) / 1e9 for sizes in zip(*samples, strict=True))
    return Measure(seconds, total, largest, text)


def _resident_bytes(root: psutil.Process) -> tuple[int, int]:
    """Of the whole tree, and of its largest process."""
    total = largest = 0
    with suppress(psutil.NoSuchProcess):
        children = root.children(recursive=True)
        for process in [root, *children]:
            with suppress(psutil.NoSuchProcess):
                # Forked workers share most of their pages, which must count only once.
                info = process.memory_full_info() if children else process.memory_info()
                total += getattr(info, "pss", info.rss)
                largest = max(largest, info.rss)
    return total, largest


def data_share(fold: Path) -> float:
    """The share of a run's training loop that went on getting batches."""
    rows = [json.loads(line) for line in (fold / "log.jsonl").read_text().splitlines()]
    return sum(row["data_seconds"] for row in rows) / rows[-1]["seconds"]


def table(rows: Sequence[Row], ours: str = "autoseg", peer: str = "peer") -> str:
    """Markdown. The ratio is the peer's time over ours."""
    return markdown_table(
        ["work", ours, peer, "ratio", "target", "note"],
        [
            [
                row.work,
                _cell(row.ours),
                _cell(row.peer),
                f"{row.peer.seconds / row.ours.seconds:.1f}x" if row.peer else "",
                row.target,
                row.note,
            ]
            for row in rows
        ],
    )


def _cell(found: Measure | None) -> str:
    if found is None:
        return ""
    seconds = f"{found.seconds:.{1 if found.seconds >= 10 else 2}f} s"
    return seconds if found.peak_gb is None else f"{seconds}, {found.peak_gb:.2f} GB"


def report(rows: Iterable[Row], ours: str = "autoseg", peer: str = "peer") -> None:
    """Print the table, and each row as it comes, so that a late failure loses nothing."""
    done = []
    for row in rows:
        done.append(row)
        print(table([row]).splitlines()[-1], file=sys.stderr, flush=True)
    print(f"{machine()}\n\n{table(done, ours, peer)}")
