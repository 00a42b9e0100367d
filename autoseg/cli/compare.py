"""autoseg_compare"""

from autoseg.cli.common import Arguments, Parser, add_device, add_root, command


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_compare",
        description="Compare a data set's trained methods in tables and figures, and record the "
        "best model or ensemble for autoseg_predict.",
    )
    add = parser.add_argument
    add("dataset", help="its number, name or folder")
    add("--methods", nargs="+", default=(), metavar="RUN", help="such as Auto_3d (default: all)")
    add("--on", metavar="DATASET", help="score the methods on another data set; records nothing")
    add("--quick", "--disable_ensembling", action="store_true", help="record the best single run")
    for flag in ("-c", "-tr", "-p"):
        add(flag, nargs="+", default=(), metavar="NAME", help="chooses runs, as in nnU-Net")
    parser.ignore("-np", nargs=1)
    parser.ignore("--no_overwrite")
    add_device(parser)
    add_root(parser)
    options = vars(parser.parse_args(argv))

    from autoseg.cli.nnunet import find_runs
    from autoseg.inference.comparison import compare

    if any(words := [options.pop(key) for key in ("c", "tr", "p")]):
        runs = find_runs(options["root"], options["dataset"], *words)
        options["methods"] = [*options["methods"], *(run.name for run in runs)]
    comparison = compare(**options)
    print(f"{comparison}\n\nTables and figures: {comparison.page}")
