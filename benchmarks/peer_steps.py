"""Runs in nnU-Net's own environment: prints the mean seconds of a training step, data included.

python peer_steps.py DATASET WARM_UP STEPS
"""

import sys
import time

import torch
from nnunetv2.run.run_training import get_trainer_from_args

if __name__ == "__main__":
    trainer = get_trainer_from_args(sys.argv[1], "3d_fullres", 0, device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    for count in map(int, sys.argv[2:4]):
        began = time.perf_counter()
        for _ in range(count):
            trainer.train_step(next(trainer.dataloader_train))
    print((time.perf_counter() - began) / count)
