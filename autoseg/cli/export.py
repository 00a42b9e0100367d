"""autoseg_export: a model as an ONNX file."""

from autoseg.cli.common import Arguments, Parser, command


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_export",
        description="Write a model's network as ONNX, with a JSON of its preprocessing beside it.",
    )
    parser.add_argument("-m", "--model", required=True, help="a model folder of autoseg or nnU-Net")
    parser.add_argument("-o", "--output", required=True, help="FILE.onnx")
    parser.add_argument("-f", "--folds", nargs="+", help="default: the mean of the finished folds")
    parser.add_argument("--overwrite", action="store_true", help="replace existing files")
    options = parser.parse_args(argv)
    from autoseg.inference.export import export

    print("Wrote {} and {}.".format(*export(**vars(options))))
