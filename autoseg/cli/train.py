"""autoseg_train"""

import argparse
import time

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
    add("trainer", help="Auto, DM2T, HybridVestibule, nnUNet, ...; a wrong name lists them all")
    add("fold", help="a number; all trains on every case; cv runs every fold and sums them up")
    add("--time", help="a fold's wall-clock time, such as 90s, 10m or 8h")
    add("--steps", type=int, help="a fold's steps, in place of --time")
    add("--seed", type=int, default=0)
    add("--set", type=_pair, nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    add("--labelled", type=int, metavar="N", help="the other training cases lose their labels")
    add("--from", "-pretrained_weights", dest="start_from", metavar="MODEL", help="fine-tune it")
    add("--name", help="added to the run's folder name, to keep variants apart")
    add("--val", action="store_true", help="validate a finished run again")
    add("--overwrite", action="store_true", help="replace the run that is there")
    add("--c", action="store_true", help="as in nnU-Net; resuming is the default here")
    add("--slurm", type=_pair, nargs="*", metavar="KEY=VALUE", help="submit a job a fold")
    add_device(parser)
    add_root(parser)
    return parser


@command
def main(argv: Arguments) -> None:
    started = time.monotonic()
    args = _parser().parse_args(argv)
    from autoseg.progress import log
    from autoseg.trainers.run import train
    from autoseg.trainers.settings import typed

    trained = train(
        args.dataset,
        args.configuration,
        args.trainer,
        args.fold,
        root=args.root,
        time=args.time,
        steps=args.steps,
        seed=args.seed,
        device=args.device,
        settings=dict(args.set),
        labelled=args.labelled,
        start_from=args.start_from,
        name=args.name,
        validate_again=args.val,
        overwrite=args.overwrite,
        slurm=None if args.slurm is None else {key: typed(value) for key, value in args.slurm},
        started=started,
    )
    log.info(trained.describe())
