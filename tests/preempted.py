"""A trainer that sends its own process Slurm's signals, so that they come at known steps."""

import signal

from autoseg.trainers.methods.auto import AutoTrainer


class Preempted(AutoTrainer):
    def begin_step(self, network, done):
        step = round(done * self.task.budget.steps) + 1
        if number := {4: signal.SIGTERM, 8: signal.SIGUSR2}.get(step):
            signal.raise_signal(number)
