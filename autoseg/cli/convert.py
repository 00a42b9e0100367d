"""autoseg_convert"""

import argparse
from pathlib import Path

from autoseg.cli.common import Arguments, Parser, add_root, command

KINDS = {
    "p20": "COVID-19-CT-Seg (20 cases), as downloaded",
    "mosmed": "MosMedData, as downloaded",
    "folders": "a folder of scans and a folder of masks",
    "dicom": "DICOM series with RTSTRUCT files",
}


def _folder(text: str) -> Path:
    return Path(text).resolve()


def _label(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not (name and value.isdecimal()):
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=VALUE, such as liver=1")
    return name, int(value)


def _parser() -> Parser:
    parser = Parser(
        prog="autoseg_convert", description="Make a raw data set. The source is only read."
    )
    kinds = parser.add_subparsers(dest="kind", required=True)
    of = {kind: kinds.add_parser(kind, help=text, description=text) for kind, text in KINDS.items()}
    for sub in of.values():
        sub.add_argument("source", help="the folder to convert")
        sub.add_argument("-d", "--dataset", required=True, help="the new data set's number")
        sub.add_argument("--name", help="what follows the number in its folder's name")
        add_root(sub)
    for kind in ("p20", "folders"):
        of[kind].add_argument("--unlabelled", type=_folder, help="a folder of scans without masks")
    of["folders"].add_argument(
        "--masks", type=_folder, help="their folder, if the source is the folder of the scans"
    )
    of["folders"].add_argument(
        "--channels", nargs="+", metavar="NAME", help="such as CT PET (default: planning infers)"
    )
    of["folders"].add_argument(
        "--labels", nargs="+", type=_label, metavar="NAME=VALUE", help="default: named by value"
    )
    of["dicom"].add_argument(
        "--structures",
        nargs="+",
        metavar="[CLASS=]NAME[,NAME]",
        help="the structures to keep, and the class that they make up (default: all)",
    )
    return parser


@command
def main(argv: Arguments) -> None:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    if pairs := options.get("labels"):
        options["labels"] = dict(pairs)
        if len(options["labels"]) < len(pairs):
            parser.error("--labels has a name twice")
    from autoseg.experiment_planning.converters.run import convert

    folder = convert(**options)
    root = f" --root {options['root']}" if options["root"] else ""
    print(f"Next: autoseg_plan_and_preprocess -d {folder.name}{root}")
