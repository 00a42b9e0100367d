import numpy as np
import pytest

from autoseg.datasets.dataset import load_dataset
from autoseg.datasets.phantoms import chest_phantom, write_phantom_dataset
from tests.refusal import refused


def test_no_range_of_intensities_finds_the_lesions():
    pairs = [chest_phantom(np.random.default_rng(seed), (32, 64, 64)) for seed in range(8)]
    hu, lesion = (np.stack([volume.data for volume in part]) for part in zip(*pairs, strict=True))
    edges = np.arange(-1030, 1500, 10)
    taken, hit = (np.histogram(values, edges)[0].cumsum() for values in (hu, hu[lesion > 0]))
    # Every pair of a lower and an upper threshold.
    dice = 2 * np.abs(hit - hit[:, None]) / (np.abs(taken - taken[:, None]) + lesion.sum())
    assert 0.1 < dice.max() < 0.5


@pytest.mark.parametrize("shape", [(4, 12, 12), (16, 40, 32)])
def test_every_phantom_has_air_bone_and_a_lesion(shape):
    for seed in range(10):
        image, mask = chest_phantom(np.random.default_rng(seed), shape)
        assert image.shape == mask.shape == shape
        assert image.data.min() < -950 and image.data.max() > 100 and mask.data.any()


def test_the_data_set_is_written_once_and_replaces_no_other(tmp_path):
    folder = write_phantom_dataset(tmp_path / "Dataset001_Demo", 3, 2, 1, (8, 16, 16), 0)
    dataset = load_dataset(folder)
    assert [len(part) for part in (dataset.train, dataset.unlabelled, dataset.test)] == [3, 2, 1]
    written = (folder / "dataset.json").stat().st_ino
    write_phantom_dataset(folder, 3, 2, 1, (8, 16, 16), 0)
    assert (folder / "dataset.json").stat().st_ino == written
    with refused(folder):
        write_phantom_dataset(folder, 3, 2, 1, (8, 16, 16), 1)
