"""autoseg_evaluate"""

from pathlib import Path

from autoseg.cli.common import Arguments, Parser, command


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_evaluate",
        description="Score masks against references: metrics.csv, summary.json and report.html.",
    )
    add = parser.add_argument
    add("-r", "--reference", required=True, help="a folder of label maps, or one")
    add("-p", "--prediction", required=True, help="a folder of masks with the same names, or one")
    add("-o", "--output", required=True, help="the folder for the results")
    add("-i", "--images", help="scans for the overlays (default: imagesTr beside labelsTr)")
    add(
        "--labels",
        "-djfile",
        metavar="JSON",
        help="a dataset.json (default: beside the references)",
    )
    add("--tolerance", type=float, default=3.0, metavar="MM", help="of the NSD (default: 3)")
    add("--only-predicted", "--chill", action="store_true", help="skip references without a mask")
    add("--overwrite", action="store_true", help="replace files of your own in the output")
    args = parser.parse_args(argv)

    from autoseg.evaluation.evaluate import evaluate

    summary = evaluate(
        args.reference,
        args.prediction,
        args.output,
        images=args.images,
        labels=args.labels,
        tolerance_mm=args.tolerance,
        only_predicted=args.only_predicted,
        overwrite=args.overwrite,
    )
    print(f"{summary} See {Path(args.output) / 'report.html'}")
