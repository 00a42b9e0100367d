import shutil
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from autoseg.datasets.cases import find_images
from autoseg.datasets.dataset import labels_from_json
from autoseg.inference.predict import predict
from autoseg.volumes.dicom_seg import write_segmentation
from autoseg.volumes.io import as_volume, read_labels, read_volume
from tests.dicom_files import (
    CORONAL,
    REAL,
    edited,
    merge_into_enhanced,
    real,
    rectangle,
    write_index,
    write_rtstruct,
    write_scout_and_report,
    write_series,
)
from tests.refusal import refused

HU = np.random.default_rng(0).integers(-1000, 1000, (5, 12, 14))
CLASSES = labels_from_json({"labels": {"Größe\\1": 1, "absent": 2, "other": 300}}, "test")
REGIONS = labels_from_json(
    {"labels": {"whole": [1, 300], "core": 300}, "regions_class_order": [1, 300]}, "test"
)


def heights(*millimetres):
    return [(10, 20, z) for z in millimetres]


def segments(path, like):
    """(Z, Y, X, segments), looked up by the source slices' identifiers."""
    headers = map(pydicom.dcmread, like.source.iterdir())
    uids = [h.SOPInstanceUID for h in sorted(headers, key=lambda h: h.ImagePositionPatient[2])]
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
        (heights(0, 2, 4, 6, 10), ["gap of 4 mm"]),
        (heights(0, 1, 2, 3, 5, 6, 7, 8, 13, 18, 23), ["gap of 2 mm", "1 mm is usual"]),
        (heights(0, 1, 2, 3, 8, 13, 18, 28, 33), ["gap of 10 mm", "5 mm is usual"]),
        (heights(0, 2, 4, 6, 7, 8, 10, 12, 14), ["between two slices", "usual 2 mm"]),
        (heights(0, 2, 2, 4, 6), ["same position"]),
        ([(0, 3 * (z > 2), 2 * z) for z in range(5)], ["shifted by up to 3 mm"]),
    ],
)
def test_missing_and_misplaced_slices_are_refused(tmp_path, positions, named):
    series, _ = write_series(tmp_path, np.zeros((len(positions), 4, 4)), positions)
    with refused(tmp_path, series["SeriesInstanceUID"], *named):
        read_volume(tmp_path)


@pytest.mark.parametrize("syntax", ["ExplicitVRLittleEndian", "JPEGLSLossless", "Deflated"])
def test_tags_for_display_and_spacing_leave_the_values_alone(tmp_path, syntax):
    tags = {"PhotometricInterpretation": "MONOCHROME1", "SpacingBetweenSlices": 0}
    for file in write_series(tmp_path, HU, **tags)[1]:
        with edited(file) as item:
            if syntax == "JPEGLSLossless":
                item.compress(pydicom.uid.JPEGLSLossless)
            elif syntax == "Deflated":
                item.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    np.testing.assert_array_equal(read_volume(tmp_path).data[0], HU)


@pytest.mark.parametrize("blank", [False, True])
def test_the_scan_is_found_in_an_export(tmp_path, blank):
    series, _ = write_series(tmp_path, HU, SeriesNumber=2)
    _, (reference,) = write_series(tmp_path / "apart", HU[:1], orientation=CORONAL, **series)
    reference.rename(tmp_path / "reference")
    reference.parent.rmdir()
    write_scout_and_report(tmp_path, tmp_path, SeriesNumber=1)
    write_series(tmp_path, HU[::-1], SeriesNumber=3, ImageType=["DERIVED", "SECONDARY"])
    for file in list(tmp_path.iterdir()) * blank:
        with edited(file) as item:
            item.SOPClassUID = item.SOPInstanceUID = item.SeriesInstanceUID = ""
    write_index(tmp_path / "DIRFILE")
    np.testing.assert_array_equal(read_volume(tmp_path).data[0], HU)


def test_mixed_folders_are_refused(tmp_path):
    one, _ = write_series(tmp_path / "two", HU)
    other, _ = write_series(tmp_path / "two", HU)
    with refused(one["SeriesInstanceUID"], other["SeriesInstanceUID"]):
        read_volume(tmp_path / "two")
    _, files = write_series(tmp_path / "one", HU)
    with edited(files[-1]) as item:
        item.PixelSpacing = [1, 1]
    with refused(files[-1].name, "PixelSpacing"):
        read_volume(tmp_path / "one")
    with edited(files[-1]) as item:
        del item.ImagePositionPatient
    with refused(files[-1].name, "ImagePositionPatient"):
        read_volume(tmp_path / "one")
    write_series(tmp_path / "frames", HU[:1], ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    with refused("several frames"):
        read_volume(tmp_path / "frames")


def test_a_file_chooses_its_series_from_a_mixed_folder(tmp_path):
    write_series(tmp_path / "mixed", HU[:3])
    _, files = write_series(tmp_path / "mixed", HU)
    chosen = files[2].rename(tmp_path / "mixed/thin.dcm")
    model = Path(__file__).with_name("stored") / "v1/model"
    masks = predict(chosen, tmp_path / "out", models=model, dicom_seg=True)
    assert masks == {"thin": tmp_path / "out/thin.dcm"}
    (series,) = pydicom.dcmread(masks["thin"]).ReferencedSeriesSequence
    assert len(series.ReferencedInstanceSequence) == len(HU)


def test_an_enhanced_file_is_its_classic_twin_and_takes_a_segmentation(tmp_path):
    _, files = write_series(tmp_path / "ct", HU, slopes=[1, 0.5, 0.25, 1, 1])
    classic, order = read_volume(tmp_path / "ct"), [3, 0, 4, 1, 2]
    path = merge_into_enhanced([files[z] for z in order], tmp_path / "ct/all.dcm")
    enhanced = read_volume(tmp_path / "ct")
    np.testing.assert_array_equal(enhanced.data[0], HU)
    np.testing.assert_array_equal(enhanced.affine, classic.affine)
    write_segmentation(HU > 0, enhanced, CLASSES, tmp_path / "seg.dcm")
    frames = hd.seg.segread(tmp_path / "seg.dcm").get_pixels_by_source_frame(
        pydicom.dcmread(path).SOPInstanceUID, range(1, 6)
    )
    np.testing.assert_array_equal(frames[..., 0], HU[order] > 0)


def ramp(lps):
    """A value for each place, which linear interpolation keeps exactly."""
    return lps @ (3.0, -5.0, 7.0)


@pytest.mark.parametrize("degrees", [0, 20, -12])
@pytest.mark.parametrize("table", [range(0, 20, 2), (0, 5, 10, 15, 16.2, 18.2, 20.2, 22.2)])
def test_tilted_and_uneven_slices_keep_their_place_in_the_world(tmp_path, degrees, table):
    down = np.array([0, np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    rows, columns = np.mgrid[:30, :8][..., None]
    places = np.array(heights(*table))[:, None, None] + 0.8 * rows * down + columns * (0.5, 0, 0)
    write_series(tmp_path, ramp(places), heights(*table), (1, 0, 0, *down), [1 / 32] * len(table))
    volume = read_volume(tmp_path)
    axes = volume.affine[:3, :3]
    np.testing.assert_allclose(axes.T @ axes, np.diag(volume.spacing_mm**2), atol=1e-5)
    assert volume.spacing_mm[0] == pytest.approx(2 * down[1], abs=1e-3)
    inner = places[1:-1, 5:-5].reshape(-1, 3)
    indices = apply_affine(np.linalg.inv(volume.affine), inner * (-1, -1, 1))
    found = ndimage.map_coordinates(volume.data[0], indices.T, order=1)
    np.testing.assert_allclose(found, ramp(inner), atol=0.1)

    mask = volume.data[0] > 0
    write_segmentation(mask, volume, CLASSES, tmp_path / "seg.dcm")
    back = hd.seg.segread(tmp_path / "seg.dcm").get_volume(segment_numbers=[1])
    written = apply_affine(back.affine, np.argwhere(back.array[..., 0])) * (-1, -1, 1)
    expected = apply_affine(volume.affine, np.argwhere(mask))
    assert len(written) == len(expected)
    np.testing.assert_allclose(written.mean(axis=0), expected.mean(axis=0), atol=1e-3)


def test_a_last_slice_cut_anywhere_is_refused(tmp_path):
    _, files = write_series(tmp_path, HU)
    content = files[-1].read_bytes()
    for length in range(132, len(content), 13):
        files[-1].write_bytes(content[:length])
        with refused(files[-1].name):
            read_volume(tmp_path)


def test_a_series_is_a_case_named_by_its_folder(tmp_path):
    write_series(tmp_path / "a.1", HU)
    assert (
        find_images(tmp_path, 1) == find_images(tmp_path / "a.1", 1) == {"a.1": (tmp_path / "a.1",)}
    )
    write_scout_and_report(tmp_path / "scout", tmp_path / "report")
    assert list(find_images(tmp_path, 1)) == ["a.1"]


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


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("SpacingBetweenSlices", [20] * 5),
        ("SpacingBetweenSlices", [-2] * 5),
        ("SliceThickness", [5] * 5),
        ("ImageOrientationPatient", [[1, 0, 0, 0, 1, 1e-10 * z] for z in range(5)]),
        ("PatientSex", ["U"] * 5),
        ("PatientBirthDate", ["00000000"] * 5),
        ("StudyTime", ["noon"] * 5),
    ],
)
def test_a_segmentation_has_the_measured_step_whatever_the_tags(tmp_path, key, values):
    for file, value in zip(write_series(tmp_path / "ct", HU)[1], values, strict=True):
        with edited(file) as item:
            setattr(item, key, value)
    like = read_volume(tmp_path / "ct")
    write_segmentation(HU > 0, like, CLASSES, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(segments(tmp_path / "seg.dcm", like)[..., 0], HU > 0)
    (shared,) = pydicom.dcmread(tmp_path / "seg.dcm").SharedFunctionalGroupsSequence
    (measures,) = shared.PixelMeasuresSequence
    assert measures.SpacingBetweenSlices == measures.SliceThickness == 2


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
