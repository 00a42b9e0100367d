"""Folds side by side: one on each visible GPU, or one Slurm job each."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from autoseg.errors import InputError, needs_extra, raise_faults
from autoseg.processes import end_with_parent, own_cores
from autoseg.progress import log
from autoseg.trainers.fold import Fold
from autoseg.trainers.request import Request

SLURM_MINUTES = 24 * 60  # a job that reaches its limit is queued again, and resumes
MAX_REQUEUES = 100


def on_devices(request: Request, folds: Sequence[str], devices: Sequence[str]) -> None:
    log.info(f"Training {len(folds)} folds on {', '.join(devices)}; see log.jsonl in each fold.")
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(len(devices), context, _share_machine, (len(devices),)) as pool:
        jobs = [
            pool.submit(_in_turn, replace(request, device=device), folds[place :: len(devices)])
            for place, device in enumerate(devices)
        ]
        try:
            raise_faults([fault for job in jobs for fault in job.result()])
        except BrokenProcessPool:
            raise InputError(
                "A fold's process was killed, perhaps for lack of memory. Run the command again."
            ) from None
        except KeyboardInterrupt:
            for child in multiprocessing.active_children():
                child.terminate()  # which its loop takes as a request to save and stop
            raise


def _share_machine(processes: int) -> None:
    end_with_parent()
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)  # as torchrun says it
    torch.set_num_threads(min(torch.get_num_threads(), own_cores()))


def _in_turn(request: Request, folds: Sequence[str]) -> list[str]:
    """The refusals, as text, since they have to cross to another process."""
    faults = []
    for fold in folds:
        try:
            Fold(request, fold).run()
        except InputError as error:
            faults.append(f"Fold {fold}: {error}")
    return faults


class FoldJob:
    """submitit calls `checkpoint` from its signal handler before a pre-emption or a timeout."""

    def __call__(self, request: Request, fold: str) -> list[str]:
        import submitit

        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
        requeue = signal.getsignal(number := submitit.JobEnvironment()._usr_sig())
        warned: list[tuple[Any, ...]] = []

        def save_first(*arguments: Any) -> None:
            warned.append(arguments)
            signal.raise_signal(signal.SIGINT)  # the loop ends its step, saves and stops

        signal.signal(number, save_first)
        # Slurm may send SIGTERM ahead of its warning. The loop then saves and stops, but only the
        # warning queues the job again, so work goes on until that comes, or SIGKILL.
        while not warned:
            with suppress(KeyboardInterrupt):
                return _in_turn(request, [fold])
        assert callable(requeue)
        requeue(*warned[0])
        raise KeyboardInterrupt

    def checkpoint(self, *arguments: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def submit(
    request: Request, folds: Sequence[str], options: Mapping[str, Any], cluster: str = "slurm"
) -> list[Any]:
    """One job a fold. `options` are submitit's, such as slurm_partition or timeout_min."""
    with needs_extra("slurm"):
        import submitit
    logs = request.run_folder() / "slurm"
    try:
        executor = submitit.AutoExecutor(
            logs, cluster, **{f"{cluster}_max_num_timeout": MAX_REQUEUES}
        )
        gpus = int(request.device != "cpu")
        defaults = {"timeout_min": SLURM_MINUTES, "gpus_per_node": gpus, "cpus_per_task": 4}
        executor.update_parameters(**{"name": "autoseg", **defaults, **options})
        jobs = [executor.submit(FoldJob(), request, fold) for fold in folds]
    except (RuntimeError, NameError, ValueError, AssertionError) as error:  # as submitit refuses
        raise InputError(
            f"Nothing more was submitted: {error} Check --slurm and its options."
        ) from None
    log.info(f"Submitted jobs {', '.join(job.job_id for job in jobs)}, with their logs in {logs}.")
    return jobs


def wait_for(jobs: Sequence[Any]) -> None:
    faults = []
    for job in jobs:
        if job.exception():
            faults.append(f"Job {job.job_id} failed. See {job.paths.stderr}, then submit it again.")
        else:
            faults += job.result()
    raise_faults(faults)
