"""autoseg_demo"""

import contextlib
import shlex
from importlib import import_module
from pathlib import Path

from autoseg.cli.common import Arguments, Parser, command
from autoseg.errors import InputError

DATASET = "raw/Dataset001_Phantoms"
PHANTOM_SHAPE = (40, 64, 64)


def demo(folder: str | Path = "autoseg_demo", time: str = "60s") -> Path:
    """Make chest CT phantoms in the workspace `folder`, run the commands, return the report."""
    from autoseg.datasets.phantoms import write_phantom_dataset

    folder = Path(folder).absolute()
    if folder.exists() and not (folder / DATASET).parent.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files. Give the demo a new folder with --folder.")
    print(f"Making chest CT phantoms in {folder / DATASET}", flush=True)
    write_phantom_dataset(folder / DATASET, 30, 0, 6, PHANTOM_SHAPE, seed=0)
    lines = [
        "autoseg_plan_and_preprocess -d 1 --root .",
        f"autoseg_train 1 3d Auto 0 --time {shlex.quote(time)} --root .",
        f"autoseg_predict -i {DATASET}/imagesTs -o predictions --root .",
        f"autoseg_evaluate -r {DATASET}/labelsTs -p predictions -o evaluation",
    ]
    print(f"\n$ cd {shlex.quote(str(folder))}")
    with contextlib.chdir(folder):
        for line in lines:
            print(f"\n$ {line}", flush=True)
            program, *arguments = shlex.split(line)
            # The command's body, so that its errors and interrupts are this command's own.
            import_module(program.replace("_", ".cli.", 1)).main.__wrapped__(arguments)
    return folder / "evaluation" / "report.html"


@command
def main(argv: Arguments) -> None:
    parser = Parser(
        prog="autoseg_demo",
        description="Plan, train, predict and evaluate on synthetic chest CTs. Needs no download.",
    )
    parser.add_argument("--folder", default="autoseg_demo", help="the new workspace")
    parser.add_argument("--time", default="60s", help="for training (default: %(default)s)")
    args = parser.parse_args(argv)
    print(f"\nOpen {demo(args.folder, args.time)}")
