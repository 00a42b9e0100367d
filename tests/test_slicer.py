"""Segmentations as 3D Slicer saves them. Each must give what the plain label map gives."""

import csv
import json

import numpy as np
import pytest

from autoseg.cli import train
from autoseg.datasets.cases import find_images
from autoseg.evaluation.evaluate import evaluate
from autoseg.experiment_planning.converters.run import convert
from autoseg.volumes.io import read_labels, read_volume
from tests.planning import Project, assert_same_arrays
from tests.refusal import refused
from tests.synthetic import save_nifti
from tests.toy_models import voxels

ORIGIN, SPACING = np.array([12, -7, 30]), np.array([-1, -1, 2])  # tests.synthetic's, in LPS


def save_segments(path, layers, segments, corner=(0, 0, 0)):
    """`layers` are (Z, Y, X), and `segments` (name, layer, value) or, as of old, only (name,)."""
    many = len(layers) > 1
    data = np.stack(layers, axis=-1).astype(np.uint8) if many else layers[0].astype(np.uint8)
    lines = [
        "NRRD0004",
        "type: unsigned char",
        f"dimension: {data.ndim}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, data.shape[::-1]))}",
        f"space directions: {'none ' * many}(-1,0,0) (0,-1,0) (0,0,2)",
        f"kinds: {'list ' * many}domain domain domain",
        "encoding: raw",
        "space origin: ({},{},{})".format(*(ORIGIN + SPACING * corner[::-1])),
    ]
    for number, segment in enumerate(segments):
        keys = zip(("Name", "Layer", "LabelValue"), segment, strict=False)
        lines += [f"Segment{number}_{key}:={value}" for key, value in keys]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + data.tobytes())
    return path


def in_order(path, mask, names=("blob1", "blob2")):
    save_segments(path, [mask], [(names[0], 0, 1), (names[1], 0, 2)])


def swapped(path, mask, names=("Blob 1", "BLOB_2")):
    segments = [(names[1], 0, 1), (names[0], 0, 2), ("never drawn", 0, 3)]
    save_segments(path, [np.array([0, 2, 1])[mask]], segments)


def layered(path, mask):
    save_segments(path, [mask == 2, mask == 1], [("blob2", 0, 1), ("blob1", 1, 1)])


def before_shared_layers(path, mask):
    save_segments(path, [mask == 1, mask == 2], [("blob1",), ("blob2",)])


def cropped(path, mask):
    low, high = np.argwhere(mask).min(0), np.argwhere(mask).max(0) + 1
    part = mask[tuple(map(slice, low, high))]
    save_segments(path, [part], [("blob1", 0, 1), ("blob2", 0, 2)], low)


def redrawn(root, *savers):
    """A project whose label maps are saved again, each by one of `savers`."""
    project = Project(root, cases=len(savers))
    for number, save in enumerate(savers):
        plain = project.label(number)
        save(plain.with_name(f"case_{number:02}.seg.nrrd"), voxels(plain))
        plain.unlink()
    return project


def assert_as_plain(project, root):
    clean = Project(root, cases=len(list(project.raw.glob("labelsTr/*"))))
    clean.plan(), project.plan()
    assert_same_arrays(project, clean)


def test_segments_are_matched_by_name_however_they_are_stored(tmp_path):
    project = redrawn(tmp_path / "a", in_order, swapped, layered, before_shared_layers, cropped)
    assert_as_plain(project, tmp_path / "b")


@pytest.mark.parametrize("names", [("Segment_1", "Segment_2"), ("Leber", "Zyste")])
def test_files_that_agree_keep_their_numbers_whatever_the_classes_are_called(tmp_path, names):
    project = redrawn(tmp_path / "a", *[lambda path, mask: in_order(path, mask, names)] * 2)
    assert_as_plain(project, tmp_path / "b")


def test_without_a_description_the_names_are_the_classes(tmp_path):
    project = redrawn(tmp_path / "a", in_order, layered)
    (project.raw / "dataset.json").unlink()
    assert_as_plain(project, tmp_path / "b")
    assert [s.name for s in project.load().plan.labels.structures] == ["blob1", "blob2"]


def test_names_that_change_places_in_the_description_are_read_again(tmp_path):
    project = redrawn(tmp_path, in_order, swapped)
    project.plan()
    before = np.array(project.cached()[0].open().label)
    with project.edit("dataset.json") as description:
        description["labels"] |= {"blob1": 2, "blob2": 1}
    project.plan()
    np.testing.assert_array_equal(project.cached()[0].open().label, np.array([0, 2, 1])[before])


def test_a_name_that_is_no_class_is_refused_where_numbers_cannot_tell(tmp_path):
    project = redrawn(tmp_path, in_order, lambda path, mask: swapped(path, mask, ("blob1", "cyst")))
    with refused("case_01.seg.nrrd", '"cyst"', "blob2"):
        project.plan()


def test_segments_that_overlap_are_refused(tmp_path):
    def nested(path, mask):
        save_segments(path, [mask > 0, mask == 2], [("blob1", 0, 1), ("blob2", 1, 1)])

    with refused("case_01.seg.nrrd", '"blob1" and "blob2" overlap'):
        redrawn(tmp_path, in_order, nested).plan()


def test_an_empty_segmentation_is_all_background(tmp_path):
    scan = read_volume(save_nifti(tmp_path / "a.nii", np.ones((4, 5, 6), np.int16)))
    path = save_segments(
        tmp_path / "a.seg.nrrd", [np.zeros((1, 1, 1))], [("a", 0, 1)], (-9, 0.5, 0)
    )
    np.testing.assert_array_equal(read_labels(path, scan).data, np.zeros((1, 4, 5, 6)))


@pytest.mark.parametrize(
    ("labels", "expected"), [(None, [0, 1, 2]), ({"blob1": 5, "blob2": 3}, [0, 5, 3])]
)
def test_conversion_matches_by_name(tmp_path, labels, expected):
    source, clean = redrawn(tmp_path / "a", in_order, layered), Project(tmp_path / "b", cases=2)
    folder = convert("folders", source.raw, 2, root=tmp_path, labels=labels)
    declared = json.loads((folder / "dataset.json").read_text())["labels"]
    assert declared == dict(zip(("background", "blob1", "blob2"), expected, strict=True))
    for number in range(2):
        converted = voxels(folder / f"labelsTr/case_{number:02}.nii.gz")
        np.testing.assert_array_equal(converted, np.array(expected)[voxels(clean.label(number))])


def test_references_are_scored_by_name_on_the_whole_scan(tmp_path):
    project, clean = redrawn(tmp_path / "a", swapped, cropped), Project(tmp_path / "b", cases=2)
    with clean.voxels(clean.label(1)) as mask:
        drawn = np.count_nonzero(mask == 1)
        mask[0, 0, :3] = 1  # outside the crop
    evaluate(project.raw / "labelsTr", clean.raw / "labelsTr", tmp_path / "out")
    with (tmp_path / "out/metrics.csv").open() as table:
        dice = [float(row["dice"]) for row in csv.DictReader(table)]
    assert dice == pytest.approx([1, 1, 2 * drawn / (2 * drawn + 3), 1], abs=1e-4)


def test_numbers_that_differ_cannot_be_scored_against_unnamed_ones_without_labels(tmp_path):
    project, clean = redrawn(tmp_path / "a", in_order, swapped), Project(tmp_path / "b", cases=2)
    (project.raw / "dataset.json").unlink()
    with refused("case_00.seg.nrrd", "case_00.nii.gz", "dataset.json"):
        evaluate(project.raw / "labelsTr", clean.raw / "labelsTr", tmp_path / "out")


def test_validation_scores_as_with_plain_label_maps(tmp_path):
    tables = []
    for project in (
        redrawn(tmp_path / "a", swapped, cropped, layered),
        Project(tmp_path / "b", cases=3),
    ):
        project.plan(folds=2)
        command = ["1", "3d", "Auto", "0", "--steps", "2", "--device", "cpu"]
        assert train.main([*command, "--root", str(project.root)]) == 0
        tables.append(next(project.root.rglob("validation/metrics.csv")).read_text())
    assert tables[0] == tables[1]


def test_a_segmentation_beside_its_scan_is_no_scan(tmp_path):
    scan = save_nifti(tmp_path / "a.nii", np.ones((4, 5, 6), np.int16))
    in_order(tmp_path / "a.seg.nrrd", np.ones((4, 5, 6)))
    assert find_images(tmp_path, 1) == {"a": (scan,)}
