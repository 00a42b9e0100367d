"""The training loop: the clock, the log, checkpoints and stopping."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from autoseg import ranks
from autoseg.datasets.cases import some
from autoseg.device import is_out_of_memory
from autoseg.errors import InputError
from autoseg.progress import Progress, log
from autoseg.trainers.budget import Budget
from autoseg.trainers.data.batches import Batch, Batches
from autoseg.trainers.engine.checkpoint import Position, load_checkpoint, save_checkpoint
from autoseg.trainers.engine.clock import Clock
from autoseg.trainers.engine.journal import Journal
from autoseg.trainers.engine.learner import Learner

# At most a tenth of the run or five minutes may be lost; these leave room for the step under way.
CHECKPOINTS = 12
CHECKPOINT_SECONDS = 240
LOG_ROWS = 120  # reading a loss waits for the GPU, so it is done this often and no more
LOG_SECONDS = 10
HELD_OUT_POINTS = 20
HELD_OUT_STEPS = 10  # the fewest between two points, so that the curve costs little
# On two cores, compiling takes one to three minutes. It saves up to a third of the rest.
COMPILE_FROM_SECONDS = 1200
TIMED_STEPS = 50  # after these, the seconds that are left are known well enough


@dataclass
class Loop:
    learner: Learner
    batches: Batches
    folder: Path
    length: Budget  # of the steps alone
    workers: int = 0
    held_out: Batch | None = None  # its loss is drawn in the curves, and chooses nothing

    def run(self) -> Position:
        position = load_checkpoint(self.folder, self.learner.parts())
        if position.step:
            log.info(f"Resuming at step {position.step}, {position.done:.0%} done.")
        try:
            if position.done < 1:
                self._run(position)
        except (RuntimeError, ValueError) as error:
            if not is_out_of_memory(error) and (cause := self._explain(error, position.step)):
                raise InputError(cause) from error
            raise
        return position

    def _explain(self, error: Exception, step: int) -> str | None:
        """What the user can do about an error of torch's, if anything."""
        if "DataLoader worker" in str(error):
            cases = some(self.batches.case_names(step))
            return (
                f"A loader worker died near step {step + 1} (cases {cases}): {error} "
                "Run the same command again; if memory is short, add --set workers=0."
            )
        summary = str(error).partition("\n")[0]
        settings = self.learner.trainer.settings
        if step == 0 and (settings.patch or settings.batch):
            return (
                f"The first step failed on {self.batches.size} patches of "
                f"{self.batches.samplers[0].patch}: {summary}. Raise --set patch and batch, or "
                "leave them out."
            )
        return None

    def _run(self, position: Position) -> None:
        tensorboard = self.learner.trainer.settings.tensorboard
        first = ranks.rank() == 0
        journal = Journal(self.folder, position.step, tensorboard) if first else None
        clock = Clock(self.learner.hardware.device, self.length.seconds or 0)
        timed_until = position.step + TIMED_STEPS
        stream = self.batches.stream(position.step, self.learner.hardware.device, self.workers)
        saved, logged, held = (Position(**vars(position)) for _ in range(3))
        pending: list[dict[str, Tensor]] = []
        waited = 0.0
        with (
            closing(stream),
            Progress("Training", position.done) as progress,
            _deferred_interrupts() as interrupted,
        ):
            while position.done < 1:
                asked = time.monotonic()
                batch = next(stream)
                waited += time.monotonic() - asked
                pending.append(self.learner.step(batch, position.step, position.done))
                position.step += 1
                seconds, stop = _agree(clock.tick(), interrupted.is_set())
                position.seconds += seconds
                position.done = self._share_done(position)
                if position.step == timed_until and self._compiling_repays(position):
                    log.info("Compiling the network, which a run of this length wins back.")
                    self.learner.compile()
                save = stop or _due(saved, position, CHECKPOINTS, CHECKPOINT_SECONDS)
                if save or _due(logged, position, LOG_ROWS, LOG_SECONDS):
                    row = self._means(pending, position) | {"data_seconds": waited}
                    spaced = position.step - held.step >= HELD_OUT_STEPS or position.done == 1
                    if self.held_out and spaced and _due(held, position, HELD_OUT_POINTS):
                        row["validation"] = self.learner.held_out_loss(self.held_out)
                        held = Position(**vars(position))
                    if journal:
                        journal.add(row)
                    progress.update(position.done, f"step {position.step}, loss {row['loss']:.3f}")
                    logged, pending, waited = Position(**vars(position)), [], 0.0
                if save:
                    self._save(position)
                    saved = Position(**vars(position))
                if stop:
                    break
        if journal:
            journal.close()
        if stop:
            raise KeyboardInterrupt

    def _compiling_repays(self, position: Position) -> bool:
        left = position.seconds * (1 - position.done) / position.done
        undecided = self.learner.trainer.settings.compile is None
        return (
            undecided
            and self.learner.hardware.device.type == "cuda"
            and left > COMPILE_FROM_SECONDS
        )

    def _share_done(self, position: Position) -> float:
        if self.length.steps:
            return position.step / self.length.steps
        assert self.length.seconds
        # Never backwards: start-up differs a little when a run resumes, and so does the length.
        share = max(position.done, position.seconds / self.length.seconds)
        return 1.0 if share + 0.5 * share / position.step >= 1 else share

    def _means(self, pending: list[dict[str, Tensor]], position: Position) -> dict[str, float]:
        means = {}
        for name in pending[-1]:
            values = torch.stack([losses[name] for losses in pending if name in losses]).float()
            means[name] = float(values.mean())
        if not math.isfinite(means["loss"]):
            bad = next(i for i, losses in enumerate(pending) if not losses["loss"].isfinite())
            raise self._diverged(position.step - len(pending) + bad + 1)
        return vars(position) | {"rate": self.learner.optimiser.param_groups[0]["lr"]} | means

    def _save(self, position: Position) -> None:
        if not self.learner.is_finite():
            raise self._diverged(position.step)
        if ranks.rank() == 0:
            save_checkpoint(self.folder, position, self.learner.parts())

    def _diverged(self, step: int) -> InputError:
        return InputError(
            f"The loss or the weights became NaN or infinite at step {step}. The last good "
            f"checkpoint in {self.folder}, if any, is intact. Resume with --set precision=float32, "
            "or start again with --overwrite and a lower --set rate=..."
        )


def _due(last: Position, now: Position, times: int, seconds: float = math.inf) -> bool:
    return int(now.done * times) > int(last.done * times) or now.seconds - last.seconds >= seconds


def _agree(seconds: float, stop: bool) -> tuple[float, bool]:
    """All ranks must follow one clock and stop at one step."""
    if ranks.world_size() == 1:
        return seconds, stop
    both = torch.tensor([seconds, stop], dtype=torch.float64)
    torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX)
    return float(both[0]), bool(both[1])


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM waits for the step to end and be saved; a second does not."""
    interrupted = threading.Event()

    def note(number: int, _: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
