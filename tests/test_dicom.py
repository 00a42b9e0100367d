import shutil
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from autoseg.datasets.cases import find_images
from autoseg.datasets.dataset import labels_from_json, load_dataset
from autoseg.experiment_planning.converters.run import convert
from autoseg.volumes.dicom_seg import write_segmentation
from autoseg.volumes.io import as_volume, read_labels, read_volume
from autoseg.volumes.rtstruct import read_structure_set
from tests.dicom_files import rectangle, write_rtstruct, write_series
from tests.refusal import refused

HU = np.random.default_rng(0).integers(-1000, 1000, (5, 12, 14))
REAL = Path(__file__).parents[2] / "shared/data/dicom-ct"
real = pytest.mark.skipif(not REAL.is_dir(), reason=f"needs the real series in {REAL}")
CLASSES = labels_from_json({"labels": {"Größe\\1": 1, "absent": 2, "other": 300}}, "test")
REGIONS = labels_from_json(
    {"labels": {"whole": [1, 300], "core": 300}, "regions_class_order": [1, 300]}, "test"
)


def heights(*millimetres):
    return [(10, 20, z) for z in millimetres]


def segments(path, like):
    """(Z, Y, X, segments), looked up by the source slices' identifiers."""
    uids = [header.SOPInstanceUID for header in like.header.slices]
    return hd.seg.segread(path).get_pixels_by_source_instance(
        uids, assert_missing_frames_are_empty=True
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffled_oblique_series_agrees_with_simpleitk(tmp_path, seed):
    axes = Rotation.random(random_state=seed).as_matrix().T
    write_series(tmp_path, HU, 7 + np.outer(range(5), 2.5 * axes[2]), axes[:2].ravel())
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    volume = read_volume(tmp_path)
    np.testing.assert_array_equal(volume.data[0], HU)
    np.testing.assert_allclose(volume.affine, as_volume(expected).affine, atol=1e-4)


def test_each_slice_has_its_own_slope_and_other_files_are_passed_over(tmp_path):
    values = HU + np.array([0, 0.5, 0.25, 0, 0])[:, None, None]
    series, files = write_series(tmp_path, values, slopes=[1, 0.5, 0.25, 1, 1])
    compressed = pydicom.dcmread(files[3])
    compressed.compress(pydicom.uid.RLELossless)
    compressed.save_as(files[3])
    write_rtstruct(tmp_path / "rs.dcm", series, {"a": [rectangle(0, (1, 2), (1, 2))]})
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "._IM1.dcm").write_text("litter")
    np.testing.assert_array_equal(read_volume(tmp_path).data[0], values)


def test_positions_rounded_to_a_tenth_are_even(tmp_path):
    write_series(tmp_path, HU, heights(0, 0.6, 1.3, 1.9, 2.5))
    assert read_volume(tmp_path).spacing_mm[0] == pytest.approx(0.625)


@pytest.mark.parametrize(
    ("positions", "named"),
    [
        (heights(0, 2, 4, 8, 10), ["gap of 4 mm", "2 mm is usual"]),
        (heights(0, 2, 4, 6.5, 9), ["uneven", "2.5 mm"]),
        (heights(0, 2, 2, 4, 6), ["same position"]),
        ([(0, 2 * z * np.tan(np.radians(20)), 2 * z) for z in range(5)], ["tilted by 20.0"]),
    ],
)
def test_slices_off_a_regular_grid_are_refused(tmp_path, positions, named):
    series, _ = write_series(tmp_path, HU, positions)
    with refused(tmp_path, series["SeriesInstanceUID"], *named):
        read_volume(tmp_path)


def test_mixed_folders_are_refused(tmp_path):
    one, _ = write_series(tmp_path / "two", HU)
    other, _ = write_series(tmp_path / "two", HU)
    with refused(one["SeriesInstanceUID"], other["SeriesInstanceUID"]):
        read_volume(tmp_path / "two")
    _, (localiser,) = write_series(tmp_path, HU[:1], orientation=(0, 1, 0, 0, 0, -1), **one)
    write_series(tmp_path / "one", HU, **one)
    localiser.rename(tmp_path / "one/localiser")
    with refused("localiser", "ImageOrientationPatient"):
        read_volume(tmp_path / "one")
    write_series(tmp_path / "frames", HU[:1], ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    with refused("several frames"):
        read_volume(tmp_path / "frames")


def test_a_last_slice_cut_anywhere_is_refused(tmp_path):
    _, files = write_series(tmp_path, HU)
    content = files[-1].read_bytes()
    for length in range(132, len(content), 13):
        files[-1].write_bytes(content[:length])
        with refused(files[-1].name):
            read_volume(tmp_path)


def test_a_series_is_a_case_named_by_its_folder(tmp_path):
    _, files = write_series(tmp_path / "a.1", HU)
    assert (
        find_images(tmp_path, 1) == find_images(tmp_path / "a.1", 1) == {"a.1": (tmp_path / "a.1",)}
    )
    with refused("folder of its series"):
        find_images(files[0], 1)


def test_contours_have_holes_and_islands(tmp_path):
    series, _ = write_series(tmp_path / "ct", HU)
    ring = [rectangle(1, (1, 9), (2, 11)), rectangle(1, (3, 5), (4, 8))]
    over_the_edge = rectangle(3, (-4, 2), (12, 19))
    structures = {"a": [*ring, over_the_edge], "between": [rectangle(1.5, (1, 3), (1, 3))]}
    contours = read_structure_set(write_rtstruct(tmp_path / "rs.dcm", series, structures))
    expected = np.zeros(HU.shape, bool)
    expected[1, 1:9, 2:11] = expected[3, :2, 12:] = True
    expected[1, 3:5, 4:8] = False
    like = read_volume(tmp_path / "ct")
    np.testing.assert_array_equal(contours.rasterise("a", like), expected)
    with refused("rs.dcm", "between", "no slice"):
        contours.rasterise("between", like)


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
@pytest.mark.parametrize("empty", [False, True])
def test_a_segmentation_reads_back(tmp_path, labels, empty):
    series, _ = write_series(
        tmp_path / "ct", HU, SpecificCharacterSet="ISO_IR 100", PatientName="Jörg"
    )
    like = read_volume(tmp_path / "ct")
    mask = np.select([HU > 500, HU > 0], [300, 1]) * (not empty)
    mask[1] = 0
    write_segmentation(mask, like, labels, tmp_path / "seg.dcm")
    expected = np.stack([np.isin(mask, structure.values) for structure in labels.structures], -1)
    np.testing.assert_array_equal(segments(tmp_path / "seg.dcm", like), expected)
    written = pydicom.dcmread(tmp_path / "seg.dcm")
    assert (written.StudyInstanceUID, written.PatientName) == (series["StudyInstanceUID"], "Jörg")
    assert written.SegmentSequence[0].SegmentLabel in ("Größe 1", "whole")


def test_a_segmentation_needs_a_series(tmp_path):
    like = as_volume(nib.Nifti1Image(HU.T.astype(np.int16), np.eye(4)))
    with refused("not a DICOM series"):
        write_segmentation(HU > 0, like, CLASSES, tmp_path / "seg.dcm")
    assert not list(tmp_path.iterdir())


@real
def test_the_real_series_is_the_published_image_and_takes_its_mask(tmp_path):
    series, image = read_volume(REAL / "series"), nib.load(REAL / "image.nii.gz")
    np.testing.assert_array_equal(series.data[0].T, image.dataobj)
    np.testing.assert_allclose(series.affine[:, [2, 1, 0, 3]], image.affine, atol=1e-3)
    mask = read_labels(REAL / "mask.nii.gz", series).data[0]
    write_segmentation(mask, series, CLASSES, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(segments(tmp_path / "seg.dcm", series)[..., 0], mask)
    shutil.copytree(REAL / "series", tmp_path / "gap", ignore=lambda *_: ["000020.dcm"])
    with refused("gap of 6.54 mm"):
        read_volume(tmp_path / "gap")


@real
def test_the_real_structure_set_converts_to_the_published_mask(tmp_path):
    (case,) = load_dataset(convert("dicom", REAL, 1, root=tmp_path)).train.values()
    ours, theirs = (nib.load(path).get_fdata() > 0 for path in (case.label, REAL / "mask.nii.gz"))
    assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) >= 0.99
