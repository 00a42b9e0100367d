"""autoseg_reproduce"""

from autoseg.cli.common import Arguments, Parser, add_device, add_root, command


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_reproduce",
        description="Train what one of the papers' tables needs, and write the table. The same "
        "command again carries on.",
    )
    add = parser.add_argument
    add("table", help="such as dm2t-p20 or vestibule-ablation; a wrong name lists them all")
    add("-d", "--dataset", required=True, help="its number, name or folder")
    add("--on", metavar="DATASET", help="the second data set of dm2t-generalisation")
    add("--time", help="for each fold of each method, such as 10m (default: the method's own)")
    add("--steps", type=int, help="in place of --time")
    add("--seed", type=int, default=0)
    add(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="for all methods"
    )
    add("--name", help="added to the folder names, to keep variants apart")
    add("--overwrite", action="store_true", help="replace the runs that are there")
    add("--experiments", metavar="JSON", help="your own list of methods and tables")
    add_device(parser)
    add_root(parser)
    options = vars(parser.parse_args(argv))

    from autoseg.trainers.reproduce import reproduce

    settings = dict(pair.partition("=")[::2] for pair in options.pop("set"))
    comparison = reproduce(**options, settings=settings)
    print(f"{comparison}\n\nTables and figures: {comparison.page}")
