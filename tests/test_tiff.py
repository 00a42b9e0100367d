import json

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from autoseg.cli import predict
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.volumes.io import read_labels, read_volume, write_volume
from autoseg.volumes.volume import REVERSE, Volume
from tests.planning import Project
from tests.refusal import refused
from tests.synthetic import blob_case
from tests.toy_models import STORED, copy_stored_model, voxels

STACK = np.random.default_rng(0).integers(0, 100, (6, 20, 24), np.uint8)
TWO = np.stack([STACK, STACK + 100])
PLANES = {"photometric": "rgb", "planarconfig": "separate"}  # the default for 3 or 4 slices
TURNED = [(274, 3, 1, 6, True)]  # the tag Orientation


def imagej(spacing, unit="mm"):
    z, y, x = spacing
    notes = {"axes": "ZYX", "spacing": z, "unit": unit}
    return {"imagej": True, "resolution": (1 / x, 1 / y), "metadata": notes}


def ome(**sizes):
    return {
        "ome": True,
        "metadata": {"axes": "ZYX"} | {f"PhysicalSize{k}": v for k, v in sizes.items()},
    }


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (STACK > 80, {}),
        (STACK, {"photometric": "miniswhite"}),
        (STACK.astype(">i2"), {"byteorder": ">", "compression": "zlib"}),
        (STACK.astype(">f4"), {"byteorder": ">", "compression": "lzw"}),
        (STACK.astype("i1") - 50, {}),
        (STACK.astype("i8"), {"bigtiff": True}),
        (STACK.astype("f8"), {"tile": (16, 16)}),
        (STACK, {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}),
        (STACK, {"imagej": True, "metadata": {"axes": "TYX"}}),
        (STACK, {"resolution": (300, 300), "metadata": None}),
        (STACK[0], {"extratags": TURNED, "compression": "zlib"}),
        (STACK[:3].astype("i2"), PLANES),
        (STACK[:4], PLANES),
        (TWO, {}),
        (TWO, {"ome": True, "metadata": {"axes": "CZYX"}}),
    ],
)
def test_values_are_read_as_they_were_saved(tmp_path, data, options):
    tifffile.imwrite(tmp_path / "a.tif", data, **options)
    volume = read_volume(tmp_path / "a.tif")
    np.testing.assert_array_equal(volume.data, np.array(data, ndmin=4))
    assert volume.spacing_mm.tolist() == [1, 1, 1]


def test_a_hyperstack_has_channels_or_time_points_but_not_both(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, TWO.swapaxes(0, 1), imagej=True, metadata={"axes": "ZCYX"})
    np.testing.assert_array_equal(read_volume(path).data, TWO)
    tifffile.imwrite(path, np.stack([TWO.swapaxes(0, 1)] * 2), imagej=True)
    with refused(path, "TZCYX"):
        read_volume(path)


def test_pages_written_one_by_one_are_slices_if_they_are_alike(tmp_path):
    path = tmp_path / "a.tif"
    for page in STACK:
        tifffile.imwrite(path, page, append=True)
    tifffile.imwrite(path, STACK[0, :7, :9], append=True, subfiletype=1)  # a thumbnail
    np.testing.assert_array_equal(read_volume(path).data[0], STACK)
    tifffile.imwrite(path, STACK[0, :11], append=True)
    with refused(path, "images"):
        read_volume(path)


def test_palettes_and_transparency_agree_with_pillow(tmp_path):
    path, colours = tmp_path / "a.tif", Image.fromarray(np.moveaxis(STACK[:3], 0, -1))
    for mode, shown in (("RGBA", "RGB"), ("LA", "L"), ("P", "RGB")):
        picture = colours.convert(mode)
        picture.save(path)
        expected = np.atleast_3d(picture.convert(shown))
        np.testing.assert_array_equal(np.moveaxis(read_volume(path).data[:, 0], 0, -1), expected)
    np.testing.assert_array_equal(read_labels(path).data[0, 0], picture)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (imagej((3, 0.5, 0.25)), (3, 0.5, 0.25)),
        (imagej((3, 0.5, 0.25), "\\u00B5m"), (3e-3, 5e-4, 2.5e-4)),
        (imagej((1, 1 / 72, 1 / 72), "inch"), (1, 1, 1)),
        (ome(X=0.25, Y=0.5, Z=3, ZUnit="mm"), (3, 5e-4, 2.5e-4)),
    ],
)
def test_the_voxel_size_is_the_files_own_unless_one_lies_beside_it(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    np.testing.assert_allclose(read_volume(tmp_path / "a.tif").spacing_mm, expected)
    (tmp_path / "a.json").write_text('{"spacing": [4, 2, 1]}')
    assert read_volume(tmp_path / "a.tif").spacing_mm.tolist() == [4, 2, 1]


@pytest.mark.parametrize("options", [imagej((1, 1, 1)) | {"truncate": True}, ome(), {}])
def test_a_stack_cut_anywhere_never_loses_a_slice(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, **options)
    content = path.read_bytes()
    for length in range(0, content.index(STACK[-1].tobytes()) + STACK[-1].size, 97):
        path.write_bytes(content[:length])
        with refused(path):
            read_volume(path)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.5, 0.25)])
@pytest.mark.parametrize("dtype", ["u1", "i4"])
@pytest.mark.parametrize("shape", [(1, 1, 5, 6), (1, 3, 5, 4), (2, 1, 5, 6), (3, 4, 5, 6)])
def test_what_is_written_is_read_back(tmp_path, shape, dtype, spacing):
    data = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    write_volume(Volume(data, REVERSE @ np.diag([*spacing, 1])), tmp_path / "a.tif")
    volume = read_volume(tmp_path / "a.tif")
    np.testing.assert_array_equal(volume.data, data)
    assert tuple(volume.spacing_mm) == spacing


def test_planning_takes_the_scans_voxel_size_beside_plain_boolean_masks(tmp_path):
    raw, rng, drawn = tmp_path / "raw/Dataset001_Stacks", np.random.default_rng(0), []
    for part in ("imagesTr", "labelsTr"):
        (raw / part).mkdir(parents=True)
    for name in "ab":
        image, mask = blob_case(rng, (8, 12, 10), classes=1)
        tifffile.imwrite(raw / f"imagesTr/{name}.tif", image[0], **imagej((2, 0.5, 0.5)))
        tifffile.imwrite(raw / f"labelsTr/{name}.tif", mask > 0)
        drawn.append({"1": mask.sum()})
    plan = plan_and_preprocess(1, root=tmp_path)
    assert plan.configuration("3d").spacing_mm == (2, 0.5, 0.5)
    facts = json.loads(next(tmp_path.rglob("fingerprint.json")).read_text())["cases"]
    assert [case["voxels"] for case in facts.values()] == drawn


def test_a_plan_made_for_other_voxel_sizes_is_not_trained_from(tmp_path):
    project = Project(tmp_path, cases=2)

    def save_all(**options):
        for path in originals:
            tifffile.imwrite(str(path).replace(".nii.gz", ".tif"), originals[path], **options)
            path.unlink(missing_ok=True)

    originals = {path: voxels(path) for path in project.raw.glob("*/*.nii.gz")}
    save_all()
    project.plan()
    save_all(**imagej((3, 0.5, 0.5), "micron"))
    for _ in range(2):
        with refused("case_00, case_01", "autoseg_plan_and_preprocess"):
            project.load()
    project.plan()
    assert project.load().plan.configuration("3d").spacing_mm == (3e-3, 5e-4, 5e-4)


def predicted(model, scan):
    output = scan.parent / "out"
    assert (
        predict.main(["-m", str(model), "-i", str(scan), "-o", str(output), "--device", "cpu"]) == 0
    )
    return sitk.GetArrayFromImage(sitk.ReadImage(output / scan.name))


def test_a_predicted_stack_keeps_its_voxel_size(tmp_path):
    scan, spacing = tmp_path / "a.tif", read_volume(STORED / "model_scan.nii.gz").spacing_mm
    tifffile.imwrite(scan, voxels(STORED / "model_scan.nii.gz"), **imagej(spacing))
    mask = predicted(copy_stored_model(tmp_path / "model", reads_units=True), scan)
    np.testing.assert_array_equal(mask, voxels(STORED / "model_mask.nii.gz"))
    assert json.loads((tmp_path / "out/a.json").read_text()) == {"spacing": spacing.tolist()}
    with tifffile.TiffFile(tmp_path / "out/a.tif") as tiff:
        assert tiff.imagej_metadata["spacing"] == spacing[0]


def test_a_model_that_never_saw_a_tiffs_own_voxel_size_is_not_shown_it(tmp_path):
    scan = voxels(STORED / "model_scan.nii.gz")
    tifffile.imwrite(tmp_path / "plain.tif", scan)
    tifffile.imwrite(tmp_path / "sized.tif", scan, **imagej((3, 0.5, 0.5), "micron"))
    plain, sized = (predicted(STORED / "model", tmp_path / n) for n in ("plain.tif", "sized.tif"))
    assert plain.any()
    np.testing.assert_array_equal(sized, plain)
