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
    add("--quick", action="store_true", help="try no ensembles: record the best single run")
    add_device(parser)
    add_root(parser)
    args = parser.parse_args(argv)

    from autoseg.inference.comparison import compare

    comparison = compare(**vars(args))
    print(f"{comparison}\n\nTables and figures: {comparison.page}")
