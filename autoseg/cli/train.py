"""autoseg_train"""

import argparse
import time
from pathlib import Path

from autoseg.cli.common import Arguments, Parser, add_device, add_root, command


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form key=value")
    return key.strip(), value.strip()


def _parser() -> Parser:
    parser = Parser(
        prog="autoseg_train",
        description="Train and validate a model. The same command again resumes a stopped run.",
    )
    add = parser.add_argument
    add("dataset", help="number, name or folder")
    add("configuration", help="3d, 2d, 3d_lowres or 3d_cascade")
    add("trainer", nargs="?", help="Auto, DM2T, nnUNet (default), ...; a wrong name lists them all")
    add("fold", help="a number; all trains on every case; cv runs every fold and sums them up")
    add("-tr", metavar="TRAINER", help="the trainer, as nnU-Net names it")
    add("-p", dest="plans", help="as in nnU-Net: nnUNetResEncUNetMPlans for a residual encoder")
    add("--time", help="a fold's wall-clock time, such as 90s, 10m or 8h")
    add("--steps", type=int, help="a fold's steps, in place of --time")
    add("--seed", type=int, default=0)
    add("--set", type=_pair, nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    add("--labelled", type=int, metavar="N", help="the other training cases lose their labels")
    add("--from", "-pretrained_weights", dest="start_from", type=Path, metavar="MODEL",
        help="fine-tune it")  # fmt: skip
    add("--name", help="added to the run's folder name, to keep variants apart")
    add("--val", action="store_true", help="validate a finished run again")
    add("--overwrite", action="store_true", help="replace the run that is there")
    add("--slurm", type=_pair, nargs="*", metavar="KEY=VALUE", help="submit a job a fold")
    # A run always resumes, and autoseg_compare predicts the probabilities that it needs.
    parser.ignore("--c", "--npz", "--disable_checkpointing")
    add("-num_gpus", type=int, default=1, help=argparse.SUPPRESS)
    add_device(parser)
    add_root(parser)
    return parser


@command
def main(argv: Arguments) -> None:
    started = time.monotonic()
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.trainer and args.tr:
        parser.error(f"the trainer is named twice, as {args.trainer} and as {args.tr}")
    if args.num_gpus > 1:
        parser.error(
            f"in place of -num_gpus, run: torchrun --nproc-per-node {args.num_gpus} --no-python "
            "autoseg_train ..."
        )
    from autoseg.cli.nnunet import Recipe
    from autoseg.inference.nnunet import FINAL_CHECKPOINT
    from autoseg.progress import log
    from autoseg.trainers.run import train
    from autoseg.trainers.settings import typed

    if args.start_from and args.start_from.name == FINAL_CHECKPOINT:  # as nnU-Net names a model
        args.start_from = args.start_from.parent
    recipe = Recipe.of(args.trainer or args.tr, args.plans)
    trained = train(
        args.dataset,
        args.configuration,
        recipe.trainer,
        args.fold,
        root=args.root,
        time=args.time,
        steps=recipe.steps if args.steps is None and args.time is None else args.steps,
        seed=args.seed,
        device=args.device,
        settings=recipe.settings | dict(args.set),
        labelled=args.labelled,
        start_from=args.start_from,
        name=recipe.name if args.name is None else args.name,
        validate_again=args.val,
        overwrite=args.overwrite,
        slurm=None if args.slurm is None else {key: typed(value) for key, value in args.slurm},
        started=started,
    )
    log.info(trained.describe())
