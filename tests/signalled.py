"""`python -m tests.signalled SIGNAL STEP ...` is autoseg_train, whose last rank sends itself the
signal before that step. One that came from outside would race with the end of the run."""

import signal
import sys

from autoseg import ranks
from autoseg.cli.train import main
from autoseg.trainers.engine.learner import Learner

if __name__ == "__main__":
    name, at, *words = sys.argv[1:]
    real = Learner.step

    def step(learner, batch, number, done):
        if number + 1 == int(at) and ranks.rank() == ranks.world_size() - 1:
            signal.raise_signal(signal.Signals[name])
        return real(learner, batch, number, done)

    Learner.step = step
    sys.exit(main(words))
