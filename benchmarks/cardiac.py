"""The ACDC cardiac set in the split of the semi-supervised papers (SSL4MIS)."""

import json
from pathlib import Path

VALIDATION = (28, 85, 82, 87, 19, 30, 78, 45, 2, 39)  # recipes are tuned on these
TEST = (11, 13, 84, 33, 93, 22, 68, 24, 83, 81, 80, 1, 7, 66, 8, 65, 75, 64, 59, 52)
FIRST_LABELLED = (99, 38, 50, 100, 58, 21, 49)


def arrange(
    source: Path, work: Path, scored: tuple[int, ...] = TEST, labelled: int | None = None
) -> Path:
    """A data set of links: the 70 training patients, and those `scored` as its test cases.

    With `labelled`, only that many training patients have labels.
    """
    raw = work / f"Dataset027_Cardiac_{labelled or 'all'}_{len(scored)}"
    drawn = FIRST_LABELLED[:labelled] if labelled else range(101)
    for kind in ("images", "labels"):
        for path in (source / f"{kind}Tr").iterdir():
            patient = int(path.name.removeprefix("patient")[:3])
            part = "Ts" if patient in scored else "Tr" if patient in drawn else "Un"
            link = raw / f"{kind}{part}" / path.name
            unused = link.parent.name == "labelsUn" or (
                part != "Ts" and patient in VALIDATION + TEST
            )
            if not (unused or link.exists()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
    description = json.loads((source / "dataset.json").read_bytes())
    description.pop("numTraining", None)
    (raw / "dataset.json").write_text(json.dumps(description))
    return raw
