"""The ACDC cardiac set in the split of the semi-supervised papers (SSL4MIS)."""

import json
from pathlib import Path

VALIDATION = (28, 85, 82, 87, 19, 30, 78, 45, 2, 39)  # recipes are tuned on these
TEST = (11, 13, 84, 33, 93, 22, 68, 24, 83, 81, 80, 1, 7, 66, 8, 65, 75, 64, 59, 52)


def arrange(source: Path, work: Path, scored: tuple[int, ...] = TEST) -> Path:
    """A data set of links: the 70 training patients, and those `scored` as its test cases."""
    raw = work / f"Dataset027_Cardiac{len(scored)}"
    for kind in ("images", "labels"):
        for path in (source / f"{kind}Tr").iterdir():
            patient = int(path.name.removeprefix("patient")[:3])
            link = raw / f"{kind}{'Ts' if patient in scored else 'Tr'}" / path.name
            if (patient in scored or patient not in VALIDATION + TEST) and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
    description = json.loads((source / "dataset.json").read_bytes())
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": 140}))
    return raw
