"""RT Structure Sets, through `autoseg_convert dicom`."""

import json

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine

from autoseg.cli.convert import main
from autoseg.datasets.dataset import load_dataset
from autoseg.experiment_planning.converters.run import convert
from autoseg.experiment_planning.run import plan_and_preprocess
from tests.dicom_files import (
    REAL,
    contour,
    edited,
    real,
    rectangle,
    write_index,
    write_rtstruct,
    write_scout_and_report,
    write_series,
)
from tests.refusal import refused

HU = np.random.default_rng(0).integers(-1000, 1000, (9, 12, 14))
BOX = ((2, 8), (3, 9))


def boxes(*slices):
    mask = np.zeros(HU.shape, int)
    mask[list(slices), 2:8, 3:9] = 1
    return mask


@pytest.fixture
def draw(tmp_path):
    def write(structures, **options):
        series, _ = write_series(tmp_path / "export/ct", HU, **options)
        return write_rtstruct(tmp_path / "export/rs.dcm", series, structures)

    return write


@pytest.fixture
def converted(tmp_path):
    def run(*structures):
        folder = convert("dicom", tmp_path / "export", 1, root=tmp_path, structures=structures)
        return np.asarray(nib.load(folder / "labelsTr/ct.nii.gz").dataobj).T

    return run


def test_contours_have_holes_and_islands(draw, converted):
    ring = [rectangle(1, (1, 10), (2, 11)), rectangle(1, (3, 8), (4, 9))]
    island, over_the_edge = rectangle(1, (5, 6), (6, 7)), rectangle(2, (-4, 2), (12, 19))
    beyond = rectangle(2, (20, 24), (3, 5))
    draw({"a": [island, *ring, over_the_edge, beyond], "between": [rectangle(1.5, *BOX)]})
    expected = np.zeros(HU.shape, bool)
    expected[1, 1:10, 2:11] = expected[2, :2, 12:] = True
    expected[1, 3:8, 4:9] = False
    expected[1, 5, 6] = True
    with refused("rs.dcm", "between", "no slice"):
        converted()
    np.testing.assert_array_equal(converted("a"), expected)


@pytest.mark.parametrize("error", [0, 2e-4, -2e-4, 0.02])
def test_outlines_through_voxel_centres_read_back_whole(draw, converted, error):
    """The points are those that OpenCV traces for `expected`, and rt-utils writes."""
    outer = [(1, 1), (9, 1), (9, 9), (1, 9)]
    hole = [(3, 2), (2, 3), (2, 7), (3, 8), (7, 8), (8, 7), (8, 3), (7, 2)]
    diamond = [(2, 5), (5, 2), (8, 5), (5, 8)]
    outlines = [(1, outer), (1, hole), (2, diamond), (2, diamond[::-1])]
    outlines += [(3, [(4, 4)]), (3, [(7, 2), (7, 6)])]
    draw({"a": [contour(z, np.add(points, error)) for z, points in outlines]})
    expected = np.zeros(HU.shape, bool)
    expected[1, 1:10, 1:10] = expected[3, 4, 4] = expected[3, 7, 2:7] = True
    expected[1, 3:8, 3:8] = False
    expected[2] = np.abs(np.indices(HU.shape[1:]) - 5).sum(axis=0) == 3
    np.testing.assert_array_equal(converted(), expected)


def test_interpolated_and_repeated_contours_are_read(draw, converted):
    again = np.roll(rectangle(3, *BOX), 1, axis=0)[::-1]
    with edited(draw({"a": [*(rectangle(z, *BOX) for z in (1, 2, 3)), again]})) as item:
        item.ROIContourSequence[0].ContourSequence[1].ContourGeometricType = "INTERPOLATED_PLANAR"
    np.testing.assert_array_equal(converted(), boxes(1, 2, 3))


@pytest.mark.parametrize(("kind", "overlap"), [("CLOSED_PLANAR", 1), ("CLOSEDPLANAR_XOR", 0)])
def test_crossing_contours_are_joined_unless_exclusive(draw, converted, kind, overlap):
    with edited(draw({"a": [rectangle(1, *BOX), rectangle(1, (5, 11), (6, 12))]})) as item:
        for drawn in item.ROIContourSequence[0].ContourSequence:
            drawn.ContourGeometricType = kind
    expected = boxes(1)
    expected[1, 5:11, 6:12] = 1
    expected[1, 5:8, 6:9] = overlap
    np.testing.assert_array_equal(converted(), expected)


@pytest.mark.parametrize(
    ("drawn", "skipped"),
    [
        ((1, 3, 5), [2, 4]),
        ((0, 3, 6, 7), [1, 2, 4, 5]),
        ((1, 2, 3, 5, 6), [4]),
        ((0, 1, 2, 6, 7), []),  # two lesions
        ((0, 1, 2, 7), []),
    ],
)
def test_skipped_slices_are_ignored(draw, converted, tmp_path, drawn, skipped):
    draw({"a": [rectangle(z, *BOX) for z in drawn]})
    expected = boxes(*drawn)
    expected[skipped] = 2
    np.testing.assert_array_equal(converted(), expected)
    labels = load_dataset(tmp_path / "raw/Dataset001_export").labels
    assert (labels.values, labels.ignore) == ((0, 1), 2 if skipped else None)


def test_a_skipped_slice_keeps_what_is_known_of_other_classes(draw, converted, tmp_path):
    organ = [rectangle(z, (1, 11), (1, 13)) for z in (1, 2, 3)]
    clip = [rectangle(2, (4, 5), (4, 5))]
    draw({"organ": organ, "tumour": [rectangle(z, *BOX) for z in (1, 3)], "clip": clip})
    expected = np.zeros(HU.shape, int)
    expected[2] = 4
    expected[1:4, 1:11, 1:13] = 1
    expected[1:4, 2:8, 3:9] = np.reshape((2, 4, 2), (3, 1, 1))
    expected[2, 4, 4] = 3
    np.testing.assert_array_equal(converted("organ", "tumour", "clip"), expected)


def test_a_stale_frame_of_reference_is_passed_over(draw, converted):
    with edited(draw({"a": [rectangle(1, *BOX)]})) as item:
        item.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.2.3"
    np.testing.assert_array_equal(converted(), boxes(1))


def test_a_contour_above_64_kb_is_read(draw, converted):
    angle = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    path = draw({"a": [contour(1, 6 + 4.5 * np.c_[np.cos(angle), np.sin(angle)])]})
    assert b"\x06\x30\x50\x00UN" in path.read_bytes()
    expected = np.hypot(*(np.indices(HU.shape[1:]) - 6)) < 4.5
    np.testing.assert_array_equal(converted()[1], expected)


def test_flaws_matter_only_in_the_structures_asked_for(draw, tmp_path, capsys):
    long = [contour(1, np.random.default_rng(0).uniform(2, 9, (4000, 2)))]
    box = [rectangle(1, *BOX)]
    path = draw({"a": box, "twice": box, "again": box, "bare": box, "torn": long, "lost": box})
    with edited(path) as item:
        item.StructureSetROISequence[2].ROIName = "twice"
        item.ROIContourSequence[3].ContourSequence[0].ContourData = None
        torn = item.ROIContourSequence[4].ContourSequence[0]
        torn.ContourData = torn.ContourData.replace(b"\\", b",")
        del item.StructureSetROISequence[5]
    command = f"dicom {path.parent} -d 1 --root {tmp_path} --structures".split()
    for name in ("twice", "torn"):
        assert main([*command, name]) == 1
        message = capsys.readouterr().err
        assert f'"{name}"' in message and str(path) in message and len(message) < 400
    assert main([*command, "a"]) == 0


def test_contours_follow_tilted_and_uneven_slices(draw, converted, tmp_path):
    table, down = (0, 1, 2, 3, 4, 8, 12, 16, 20), np.array([0, 0.96, 0.28])
    corners = np.array([(2.5, 1.5), (8.5, 1.5), (8.5, 7.5), (2.5, 7.5)])
    outline = corners[:, :1] * (0.5, 0, 0) + corners[:, 1:] * 0.8 * down
    positions = np.outer(table, (0, 0, 1))
    draw({"a": positions[2:8, None] + outline}, positions=positions, orientation=(1, 0, 0, *down))
    mask, affine = converted().T, nib.load(next(tmp_path.glob("raw/*/labelsTr/*"))).affine
    # Each slice reaches halfway to the next: from 1.5 to 18 mm along the table.
    volume = mask.sum() * abs(np.linalg.det(affine))
    assert volume == pytest.approx(3 * 4.8 * 16.5 * 0.96, rel=0.04)
    centre = apply_affine(affine, np.argwhere(mask).mean(axis=0)) * (-1, -1, 1)
    np.testing.assert_allclose(centre, outline.mean(axis=0) + np.array((0, 0, 9.75)), atol=0.3)


@pytest.mark.parametrize("flat", [False, True])
def test_the_scans_of_a_whole_export_are_converted_and_planned(tmp_path, flat):
    def place(*way):
        return tmp_path.joinpath("export", *(() if flat else way))

    for number, patient in enumerate(("anna", "ben", "cleo")):
        series, _ = write_series(place(patient, "ct"), HU + number, PatientID=patient)
        write_index(place(patient, "ct") / "DIRFILE")
        write_scout_and_report(place(patient, "scout"), place(patient, "report"))
        if patient != "cleo":
            structures = {"a": [rectangle(z, *BOX) for z in (number, number + 2)]}
            write_rtstruct(place(patient) / f"{patient}.dcm", series, structures)
    dataset = load_dataset(convert("dicom", place(), 1, root=tmp_path))
    assert [dataset.patients[name] for name in dataset.unlabelled] == ["cleo"]
    assert flat or list(dataset.train) == ["anna", "ben"]
    for name, case in dataset.train.items():
        number = ["anna", "ben"].index(dataset.patients[name])
        np.testing.assert_array_equal(nib.load(case.images[0]).get_fdata().T, HU + number)
        drawn = nib.load(case.label).get_fdata().T == 1
        np.testing.assert_array_equal(drawn, boxes(number, number + 2))
    assert plan_and_preprocess(1, root=tmp_path).labels.ignore == 2


def test_one_patient_id_for_everyone_is_not_used(tmp_path):
    for name in ("a", "b"):
        series, _ = write_series(tmp_path / "export" / name, HU, PatientID="ANONYMOUS")
        write_rtstruct(tmp_path / f"export/{name}.dcm", series, {"a": [rectangle(1, *BOX)]})
    folder = convert("dicom", tmp_path / "export", 1, root=tmp_path)
    assert "patients" not in json.loads((folder / "dataset.json").read_text())


@real
def test_the_real_structure_set_converts_to_the_published_mask(tmp_path):
    (case,) = load_dataset(convert("dicom", REAL, 1, root=tmp_path)).train.values()
    np.testing.assert_array_equal(
        *(nib.load(p).dataobj for p in (case.label, REAL / "mask.nii.gz"))
    )
