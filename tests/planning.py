"""Shared by the planning tests."""

import json
from contextlib import contextmanager
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest

from autoseg.errors import InputError
from autoseg.experiment_planning.cache import cache_cases
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.run import plan_and_preprocess
from tests.synthetic import make_dataset

NAME = "Dataset001_Blobs"
ORIENTATIONS = [
    np.array([order, signs]).T
    for order in permutations(range(3))
    for signs in product((1, -1), repeat=3)
]


class Project:
    """A workspace with one small data set, whose CT scans have air along one side."""

    def __init__(self, root, **options):
        self.root, self.raw = root, make_dataset(root, **{"shape": (12, 20, 16)} | options)
        self.folder = root / "preprocessed" / NAME
        if options.get("channels", ["CT"])[0].upper() == "CT":
            for path in self.raw.glob("images*/*_0000.nii.gz"):
                with self.voxels(path) as data:
                    data[0] = -1024

    def image(self, number):
        return self.raw / f"imagesTr/case_{number:02}_0000.nii.gz"

    def label(self, number):
        return self.raw / f"labelsTr/case_{number:02}.nii.gz"

    @contextmanager
    def voxels(self, path, dtype=None):
        """Yield a file's (X, Y, Z) voxels, and save them afterwards."""
        image = nib.load(path)
        data = np.array(np.asarray(image.dataobj), dtype)
        yield data
        nib.save(nib.Nifti1Image(data, image.affine), path)

    @contextmanager
    def edit(self, name):
        path = (self.raw if name == "dataset.json" else self.folder) / name
        data = json.loads(path.read_text())
        yield data
        path.write_text(json.dumps(data))

    def plan(self, **options):
        return plan_and_preprocess(1, root=self.root, **options)

    def load(self):
        return load_planned(1, self.root)

    def cached(self, configuration="3d"):
        planned = self.load()
        preprocessing = planned.plan.preprocessing(planned.plan.configuration(configuration))
        return cache_cases(planned, preprocessing, list(planned.dataset.train.values()))

    def refusal(self, **options):
        with pytest.raises(InputError) as caught:
            self.plan(**options)
        return str(caught.value)


def assert_same_arrays(one, other):
    for ours, theirs in zip(one.cached(), other.cached(), strict=True):
        np.testing.assert_array_equal(ours.open().image, theirs.open().image)
        np.testing.assert_array_equal(ours.open().label, theirs.open().label)
