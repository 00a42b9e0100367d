"""autoseg_evaluate"""

from pathlib import Path

from autoseg.cli.common import Arguments, Parser, command
from autoseg.errors import InputError


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_evaluate",
        description="Score masks against references: metrics.csv, summary.json and report.html.",
    )
    add = parser.add_argument
    add("folders", nargs="*", metavar="FOLDER", help="-r and -p, as nnU-Net takes them")
    add("-r", "--reference", help="a folder of label maps, or one")
    add("-p", "--prediction", help="a folder of masks with the same names, or one")
    add("-o", "--output", help="the folder for the results (default: that of the masks)")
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
    parser.ignore("-pfile", "-np", nargs=1)
    args = parser.parse_intermixed_args(argv)
    named = [args.reference, args.prediction]
    if len(pair := args.folders or named) != 2 or None in pair or (args.folders and any(named)):
        parser.error("give the references and the masks, either with -r and -p or as two folders")

    from autoseg.evaluation.evaluate import SUMMARY_FILE, evaluate
    from autoseg.evaluation.summary import is_summary
    from autoseg.records import write_json

    reference, prediction = map(Path, pair)
    output = Path(args.output or (prediction if prediction.is_dir() else prediction.parent))
    file = output if args.folders and output.suffix == ".json" else None  # as nnU-Net's -o is
    if file:
        if file.exists() and not (args.overwrite or is_summary(file)):
            raise InputError(f"{file} is not autoseg's. Choose another name, or add --overwrite.")
        output = file.parent if file.name == SUMMARY_FILE else file.with_suffix("")
    summary = evaluate(
        reference,
        prediction,
        output,
        images=args.images,
        labels=args.labels,
        tolerance_mm=args.tolerance,
        only_predicted=args.only_predicted,
        overwrite=args.overwrite,
    )
    if file:
        write_json(file, summary)
    print(f"{summary} See {output / 'report.html'}")
