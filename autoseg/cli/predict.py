"""autoseg_predict: masks for new scans."""

import argparse

from autoseg.cli.common import Arguments, Parser, add_device, add_root, command


def _parser() -> Parser:
    parser = Parser(
        prog="autoseg_predict",
        description="Segment scans. Each mask lies on the grid of its input.",
    )
    add = parser.add_argument
    add(
        "-i",
        "--input",
        dest="images",
        required=True,
        help="a scan, a DICOM series, or a folder of them",
    )
    add("-o", "--output", required=True, help="a folder, or a file name for a single mask")

    add = parser.add_argument_group(
        "model (default: the workspace's only one, or its best)"
    ).add_argument
    add("-m", "--model", dest="models", action="append", default=[], metavar="FOLDER",
        help="a model folder of autoseg or nnU-Net v2; repeat it for an ensemble")  # fmt: skip
    add("-d", "--dataset", help="number or name")
    add("-c", "--configuration", help="3d, 2d, 3d_lowres or 3d_cascade")
    add("-tr", "--trainer", help="such as Auto or DM2T")
    add("-p", dest="plans", help="with -d and -c, as in nnU-Net; nnUNet_results is searched too")
    add("--name", help="the --name that the run was trained with")
    add("-f", "--folds", nargs="+", help="numbers, or all (default: every fold but short trials)")
    add("-chk", dest="checkpoint", help="of an nnU-Net model (default: checkpoint_final.pth)")

    add = parser.add_argument_group("prediction (default: the model's own choices)").add_argument
    add("--tta", action="store_true", default=None, help="average over mirror images")
    add("--no-tta", "--disable_tta", dest="tta", action="store_false", default=None, help="do not")
    add(
        "--no-postprocessing", dest="postprocess", action="store_false", help="keep every component"
    )
    add("--overlap", type=float, help="of neighbouring tiles, as a share of the patch")
    add("-step_size", dest="overlap", type=step_size, metavar="STEP", help="1 - overlap")
    add("--force", action="store_true", help="also predict scans far from the training scans")

    add = parser.add_argument_group("output").add_argument
    add("--probabilities", "--save_probabilities", action="store_true", help="also <case>.npz")
    add("--dicom-seg", action="store_true", help="DICOM-SEG files, for DICOM series")
    add("--overwrite", action="store_true", help="replace finished masks and files of your own")

    # nnU-Net's scripts pass these. Here a command always carries on, and sets its own workers.
    parser.ignore("--continue_prediction", "--c", "--disable_progress_bar", "--verbose")
    parser.ignore("--not_on_device")  # sums move to the host when the device is full
    parser.ignore("-npp", "-nps", nargs=1)
    parser.add_argument("-prev_stage_predictions", dest="first_masks", help=argparse.SUPPRESS)
    add_device(parser)
    add_root(parser)
    return parser


def step_size(text: str) -> float:
    return round(1 - float(text), 9)


@command
def main(argv: Arguments) -> None:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    plans, first_masks = options.pop("plans"), options.pop("first_masks")
    named = options["dataset"] and options["configuration"]
    as_in_nnunet = named and not (options["models"] or options["name"])
    if plans and not as_in_nnunet:
        parser.error("-p goes with -d and -c, and without -m and --name")
    from autoseg.cli.nnunet import find_model
    from autoseg.inference.predict import predict

    words = {key: options[key] for key in ("dataset", "configuration", "trainer")}
    if as_in_nnunet and (
        model := find_model(options["root"], **words, plans=plans, folds=options["folds"])
    ):
        options |= dict.fromkeys(words) | {"models": model}
    if first_masks:
        print(f"The masks in {first_masks} are not read: a cascade runs its own first stage.")
    predict(**options)
