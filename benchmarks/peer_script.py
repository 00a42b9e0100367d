"""Runs in nnU-Net's own environment, without autoseg: makes a model, and records its answers.

python peer_script.py DATASET PLANS CONFIGURATION STEPS [IMAGES OUTPUT [FIRST_STAGE_MASKS]]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

CPU = torch.device("cpu")
EPOCHS, RATE = 2, 0.01


def adam(network: torch.nn.Module) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
    optimiser = torch.optim.Adam(network.parameters(), RATE)
    return optimiser, PolyLRScheduler(optimiser, RATE, EPOCHS)


def make_model(dataset: str, plans: str, configuration: str, steps: int) -> str:
    trainer = get_trainer_from_args(
        dataset, configuration, "all", plans_identifier=plans, device=CPU
    )
    if steps:
        trainer.num_epochs, trainer.num_iterations_per_epoch = EPOCHS, steps // EPOCHS
        trainer.num_val_iterations_per_epoch = 1
        # Its own optimiser would still predict only background after so few steps.
        trainer.configure_optimizers = lambda: adam(trainer.network)
        trainer.oversample_foreground_percent = 1
        trainer.run_training()
        return trainer.output_folder_base
    # For timing and geometry, the weights as they are drawn will do.
    trainer.initialize()
    prepared, model = (
        Path(trainer.preprocessed_dataset_folder_base),
        Path(trainer.output_folder_base),
    )
    shutil.copy(prepared / f"{plans}.json", model / "plans.json")
    shutil.copy(prepared / "dataset.json", model)
    trainer.save_checkpoint(str(model / "fold_all/checkpoint_final.pth"))
    return str(model)


def record_answers(model: str, images: str, output: str, coarse: str | None = None) -> None:
    """The masks of `images`, and in tile.npz a random tile with its logits."""
    predictor = nnUNetPredictor(use_mirroring=False, device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model, use_folds=("all",))
    Path(output).mkdir(parents=True, exist_ok=True)
    predictor.predict_from_files_sequential(images, output, folder_with_segs_from_prev_stage=coarse)
    channels = next(predictor.network.parameters()).shape[1]
    tile = torch.randn(1, channels, *predictor.configuration_manager.patch_size)
    with torch.no_grad():
        np.savez(f"{output}/tile.npz", tile=tile.numpy(), logits=predictor.network(tile).numpy())


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    folder = make_model(*sys.argv[1:4], int(sys.argv[4]))
    if sys.argv[5:]:
        record_answers(folder, *sys.argv[5:])
