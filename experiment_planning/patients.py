"""Which scans are of one patient, where dataset.json leaves that open: by name and by content."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from statistics import median

from autoseg.datasets.cases import some
from autoseg.datasets.dataset import Dataset
from autoseg.datasets.description import CORRECT_PATIENTS
from autoseg.experiment_planning.fingerprint import Fingerprint

# In each pattern, the first group is the part of a name that stands for the patient.
_GAP = r"[-_. ]"
_PERSON = re.compile(
    rf"(.*?(?<![a-z])(?:sub-[a-z0-9]+|(?:patient|participant|subject|subj|sub|pat|pt|p){_GAP}?\d+))"
    rf"(?={_GAP}|[a-z]|$)"
)
_VISIT = re.compile(
    r"(?!\D*\d{3,}$)"  # in CHUM_pre_014 it is the number that tells patients apart
    rf"(.+?){_GAP}(?:frame|phase|ed|es|ses|session|visit|timepoint|tp|day|week|month|baseline"
    rf"|follow{_GAP}?up|fu|pre|post|preop|postop|rescan|retest|slice|left|right)(?![a-z])"
)
_SERIAL = re.compile(rf"(.*\d){_GAP}[a-z]*\d*$")
_SITE = re.compile(rf"(?:site|cent(?:er|re)|hospital|inst[a-z]*|scanner|vendor){_GAP}?([a-z]|\d+)$")
FEWEST_SERIALS = 5  # fewer prefixes may as well be sites


def with_patients(dataset: Dataset, fingerprint: Fingerprint) -> Dataset:
    """`dataset` with the patients that its names show, and with copies of a scan as one patient."""
    patients = dict(dataset.patients)
    for first, *others in (*_namesakes(dataset), *_copies(dataset, fingerprint)):
        # Called after a case, a patient falls in the fold that this case alone would.
        patient = patients.get(first, first)
        joined = {patients.get(name, name) for name in others}
        members = [name for name, known in patients.items() if known in joined]
        patients |= dict.fromkeys([first, *others, *members], patient)
    return replace(dataset, patients=patients)


def patient_notes(dataset: Dataset, fingerprint: Fingerprint) -> list[str]:
    """What `with_patients` finds in `dataset`, for the user."""
    notes = []
    if groups := _namesakes(dataset):
        notes.append(
            f"By their names, {len(groups)} patient(s) have several scans, which stay together: "
            f"{_listed(groups, 2)}. {CORRECT_PATIENTS}"
        )
    if copies := _copies(dataset, fingerprint):
        notes.append(f"These hold the same image and count as one patient: {_listed(copies, 20)}.")
    return notes


def _listed(groups: Iterable[list[str]], most: int) -> str:
    return some((f"({some(group, 4)})" for group in groups), most)


def _copies(dataset: Dataset, fingerprint: Fingerprint) -> list[list[str]]:
    digests = {name: f.digest for name, f in (fingerprint.cases | fingerprint.unlabelled).items()}
    digests |= {dataset.test_key(name): facts.digest for name, facts in fingerprint.test.items()}
    return _groups(digests)


def _namesakes(dataset: Dataset) -> list[list[str]]:
    if dataset.patients:
        return []
    names = [*dataset.train, *dataset.unlabelled]
    if dataset.test.keys().isdisjoint(names):  # or else the test cases are numbered afresh
        names += dataset.test
    # Judged on the labelled cases, so that no other scan changes the folds.
    patterns = _telling_patterns(dataset.train)
    found = {name: [_prefix(pattern, name) for pattern in patterns] for name in names}
    return _groups({name: next(filter(None, found[name]), name.lower()) for name in names})


def _telling_patterns(names: Collection[str]) -> list[re.Pattern[str]]:
    """A prefix that many of the scans share is a site's or a study's, whatever follows it."""
    visits, serials = (
        Counter(filter(None, (_prefix(pattern, name) for name in names))).values()
        for pattern in (_VISIT, _SERIAL)
    )
    patterns = [_PERSON]
    if 2 * max(visits, default=0) < len(names):
        patterns.append(_VISIT)
    if len(serials) >= FEWEST_SERIALS and median(serials) <= 2:
        patterns.append(_SERIAL)
    return patterns


def _prefix(pattern: re.Pattern[str], name: str) -> str | None:
    match = pattern.match(name.lower())
    return match[1] if match and not _SITE.search(match[1]) else None


def _groups(keys: dict[str, str]) -> list[list[str]]:
    """The names that share their key with another, in the order given."""
    groups = defaultdict(list)
    for name, key in keys.items():
        groups[key].append(name)
    return [names for names in groups.values() if len(names) > 1]
