"""autoseg_plan_and_preprocess: check a data set, plan for it and fill the cache."""

from autoseg.cli.common import Arguments, Parser, add_root, command

PLANNERS_GB = {
    "ExperimentPlanner": None,
    "nnUNetPlannerResEncM": 8,
    "nnUNetPlannerResEncL": 24,
    "nnUNetPlannerResEncXL": 40,
}


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_plan_and_preprocess",
        description="Check a data set, plan for it and cache it. Planning again keeps your edits "
        "of plans.json and splits.json, and the options given before.",
    )
    parser.add_argument(
        "-d", "--dataset", nargs="+", required=True, help="data sets, by number, name or folder"
    )
    parser.add_argument(
        "-c",
        "--configurations",
        nargs="+",
        metavar="NAME",
        help="those to cache now: 3d (default), 2d, 3d_lowres; others are cached when trained",
    )
    parser.add_argument("--folds", type=int, metavar="K", help="the number of folds (default: 5)")
    parser.add_argument(
        "--memory",
        "-gpu_memory_target",
        type=float,
        metavar="GB",
        help="the memory of the card to plan for (default: 8)",
    )
    parser.add_argument(
        "-pl", choices=PLANNERS_GB, metavar="PLANNER", help="as in nnU-Net; it sets the --memory"
    )
    parser.add_argument(
        "--preset", metavar="p20|mosmed|vestibule", help="a paper's window, patch and protocol"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="plan afresh: discard edits, and change the folds even under trained models",
    )
    # Data is always checked, and a changed case read again. So --clean must not discard edits.
    parser.ignore("--verify_dataset_integrity", "--clean", "--no_pp", "--verbose", "--no_pbar")
    parser.ignore("-np", "-npfp", nargs="+")
    add_root(parser)
    args = parser.parse_args(argv)

    from autoseg.experiment_planning.run import plan_and_preprocess

    for dataset in args.dataset:
        plan_and_preprocess(
            dataset,
            root=args.root,
            folds=args.folds,
            memory_gb=PLANNERS_GB.get(args.pl) if args.memory is None else args.memory,
            preset=args.preset,
            configurations=args.configurations,
            overwrite=args.overwrite,
        )
