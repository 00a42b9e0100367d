import json
import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.spatial.transform import Rotation

from autoseg.volumes.folders import files_of
from autoseg.volumes.io import (
    as_volume,
    image_like,
    mask_ending,
    read_labels,
    read_volume,
    write_like,
    write_volume,
)
from tests.refusal import refused
from tests.synthetic import save_nifti

DATA = np.random.default_rng(0).integers(0, 255, (5, 6, 7)).astype(np.uint8)


@pytest.fixture
def oblique():
    image = sitk.GetImageFromArray(DATA.astype(np.int16) - 100)
    image.SetSpacing((0.7, 0.9, 2.5))
    image.SetOrigin((10, -20, 30))
    image.SetDirection(Rotation.from_rotvec([0.2, -0.9, 0.3]).as_matrix().ravel().tolist())
    return image


def assert_same_grid(one, other):
    assert one.GetSize() == other.GetSize()
    for getter in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(one, getter)(), getattr(other, getter)(), atol=1e-5)


@pytest.mark.parametrize("ending", [".nrrd", ".nhdr", ".mha", ".mhd", ".nii.gz", ".hdr", ".hdr.gz"])
def test_each_format_agrees_with_nibabel_and_takes_its_mask_back(tmp_path, oblique, ending):
    path = tmp_path / f"a{ending}"
    sitk.WriteImage(oblique, path)
    sitk.WriteImage(oblique, tmp_path / "oracle.nii")
    volume, oracle = read_volume(path), nib.load(tmp_path / "oracle.nii")
    np.testing.assert_array_equal(volume.data[0].T, oracle.dataobj)
    np.testing.assert_allclose(volume.affine[:, [2, 1, 0, 3]], oracle.affine, atol=1e-5)
    for name in (f"out/m{mask_ending(path)}", "out/n.nii"):
        write_like(DATA > 99, volume, tmp_path / name)
        mask = sitk.ReadImage(tmp_path / name)
        assert_same_grid(mask, oblique)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), DATA > 99)
    assert len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_endings_in_capitals(tmp_path, oblique, ending):
    sitk.WriteImage(oblique, tmp_path / f"a{ending}")
    volume = read_volume((tmp_path / f"a{ending}").rename(tmp_path / f"B{ending.upper()}"))
    write_like(DATA, volume, tmp_path / f"M{ending.upper()}")
    np.testing.assert_array_equal(read_labels(tmp_path / f"M{ending.upper()}").data[0], DATA)


@pytest.mark.parametrize("kind", [nib.AnalyzeImage, nib.Spm2AnalyzeImage, nib.Nifti2Pair])
@pytest.mark.parametrize("order", "<>")
def test_a_header_with_an_img_file_agrees_with_nibabel(tmp_path, kind, order):
    data = DATA.copy()
    data[:2, 0, 0] = 0x1F, 0x8B  # as a gzip file begins
    affine = nib.affines.from_matvec(np.diag([-0.7, 0.9, 2.5]), (10, -20, 30))
    header = kind.header_class(endianness=order)
    header.set_data_dtype("u1" if order == "<" else "i2")
    kind(data, affine, header).to_filename(tmp_path / "a.hdr")
    volume, oracle = read_volume(tmp_path / "a.hdr"), nib.load(tmp_path / "a.hdr")
    write_like(volume.data[0], volume, tmp_path / "mask.nii")
    mask = nib.load(tmp_path / "mask.nii")
    np.testing.assert_array_equal(mask.dataobj, data)
    np.testing.assert_allclose(mask.affine, oracle.affine, atol=1e-5)
    assert tmp_path / "a.img" in files_of(tmp_path / "a.hdr")
    (tmp_path / "a.img").write_bytes(bytes(DATA.size - 1))
    with refused("a.img", "truncated"):
        read_volume(tmp_path / "a.hdr")
    (tmp_path / "a.img").unlink()
    with refused("a.img", "missing"):
        read_volume(tmp_path / "a.hdr")


@pytest.mark.parametrize("ending", [".gipl", ".gipl.gz"])
def test_gipl_is_read_unless_it_is_truncated(tmp_path, oblique, ending):
    path = tmp_path / f"a{ending}"
    oblique.SetDirection(np.eye(3).ravel().tolist())
    sitk.WriteImage(oblique, path)
    volume = read_volume(path)
    write_like(volume.data[0] + 100, volume, tmp_path / f"mask{mask_ending(path)}")
    mask = sitk.ReadImage(tmp_path / "mask.nii.gz")
    assert_same_grid(mask, oblique)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), DATA)
    path.write_bytes(path.read_bytes()[:-20])
    with refused(path, "truncated"):
        read_volume(path)


@pytest.mark.parametrize(
    "note", ["orientation:=inferior first", "position:=1e12", "encoding:=gzip", "dimension:=big"]
)
def test_a_writers_own_notes_in_a_nrrd_change_nothing(tmp_path, oblique, note):
    path = tmp_path / "a.nrrd"
    sitk.WriteImage(oblique, path)
    clean = read_volume(path)
    path.write_bytes(path.read_bytes().replace(b"\n\n", f"\n{note}\n\n".encode(), 1))
    np.testing.assert_array_equal(read_volume(path).data, clean.data)


def test_vector_and_4d_files_are_channels(tmp_path, oblique):
    for name, join in (("vector.nrrd", sitk.Compose), ("series.mha", sitk.JoinSeries)):
        sitk.WriteImage(join([oblique, oblique + 100]), tmp_path / name)
        volume = read_volume(tmp_path / name)
        np.testing.assert_array_equal(volume.data[1], DATA)
        np.testing.assert_allclose(volume.affine, as_volume(oblique).affine, atol=1e-5)


def test_a_simpleitk_image_comes_back_as_one(oblique):
    for image in (oblique, sitk.GetImageFromArray(DATA[0])):
        mask = image_like(as_volume(image).data[0] > 9, image)
        assert_same_grid(mask, image)
        assert (sitk.GetArrayFromImage(mask) == (sitk.GetArrayFromImage(image) > 9)).all()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".png", ".tif"])
def test_truncated_files_are_refused(tmp_path, ending, compressed):
    path = tmp_path / f"a{ending}"
    noise = np.random.default_rng(0).integers(0, 255, (60, 70), np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(noise), path, compressed)
    path.write_bytes(path.read_bytes()[:-900])
    with refused(path):
        read_volume(path)


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
@pytest.mark.parametrize(("size", "named"), [(30000, "limit"), (1000, "truncated")])
def test_huge_headers_are_refused(tmp_path, oblique, ending, size, named):
    path = tmp_path / f"a{ending}"
    sitk.WriteImage(oblique, path)
    path.write_bytes(path.read_bytes().replace(b"7 6 5", b"%d %d %d" % (size, size, size)))
    with refused(path, size, named):
        read_volume(path)


@pytest.mark.parametrize(
    ("old", "new"), [(b"NDims = 3", b"NDims = -2147483648"), (b"Matrix = 1", b"Matrix = 1e+308")]
)
def test_numbers_that_would_crash_itk_are_refused(tmp_path, old, new):
    path = tmp_path / "a.mha"
    sitk.WriteImage(sitk.GetImageFromArray(DATA), path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with refused(path, new.split()[-1].decode()):
        read_volume(path)


@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".png"])
def test_a_flipped_bit_in_compressed_voxels_is_refused(tmp_path, ending):
    path = tmp_path / f"a{ending}"
    noise = np.random.default_rng(0).integers(0, 9, (90, 100), np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(noise), path, True)
    np.testing.assert_array_equal(read_volume(path).data[0, 0], noise)
    content = path.read_bytes()
    for position in range(700, len(content) - 50, 400):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 16]) + content[position + 1 :]
        )
        with refused(path):
            read_volume(path)


@pytest.mark.parametrize("ending", [".png", ".bmp", ".tif"])
def test_pictures_are_one_slice(tmp_path, ending):
    for stored in (DATA[:1], DATA[:3]):
        path = tmp_path / f"a{ending}"
        Image.fromarray(np.moveaxis(stored, 0, -1).squeeze()).save(path)
        volume = read_volume(path)
        np.testing.assert_array_equal(volume.data[:, 0], stored)
        write_like(DATA[:1] % 3, volume, tmp_path / f"mask{ending}")
        np.testing.assert_array_equal(Image.open(tmp_path / f"mask{ending}"), DATA[0] % 3)


def test_picture_masks_in_any_mode(tmp_path):
    values = DATA[0] % 3
    palette = Image.fromarray(values).convert("P")
    palette.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    grey = Image.fromarray(values)
    for picture in (palette, grey.convert("RGBA"), Image.fromarray(values.astype(np.uint16))):
        picture.save(tmp_path / "a.png")
        np.testing.assert_array_equal(read_labels(tmp_path / "a.png").data[0, 0], values)


def test_pictures_that_would_be_misread_are_refused(tmp_path):
    deep = np.moveaxis(DATA[:3], 0, -1).astype(np.uint16)
    sitk.WriteImage(sitk.GetImageFromArray(deep, isVector=True), tmp_path / "deep.png")
    with refused("deep.png", "16 bits"):
        read_volume(tmp_path / "deep.png")


def test_a_tiff_stack_takes_its_spacing_from_beside_it(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(DATA), tmp_path / "a_0000.tif")
    (tmp_path / "a.json").write_text(json.dumps({"spacing": [4, 0.5, 0.25]}))
    volume = read_volume(tmp_path / "a_0000.tif")
    assert volume.spacing_mm.tolist() == [4, 0.5, 0.25]
    write_like(DATA, volume, tmp_path / "out/a.tif")
    np.testing.assert_array_equal(read_labels(tmp_path / "out/a.tif", volume).data[0], DATA)
    with refused("a.png", "NIfTI"):
        write_volume(volume, tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tiff_stack_cut_anywhere_never_loses_a_page(tmp_path):
    path = tmp_path / "a.tif"
    first, *rest = map(Image.fromarray, DATA)
    first.save(path, append_images=rest, compression="tiff_lzw")
    content = path.read_bytes().rstrip(b"\0")
    for length in range(0, len(content), 11):
        path.write_bytes(content[:length])
        with refused(path):
            read_volume(path)


def test_what_is_no_scan_is_refused(tmp_path):
    (tmp_path / "link.nii").symlink_to("gone.nii")
    (tmp_path / "notes.txt").touch()
    os.mkfifo(tmp_path / "pipe.nii")
    causes = {"link.nii": "gone.nii", "notes.txt": ".nrrd", "pipe.nii": "plain", "x.nii": "exist"}
    for name, cause in causes.items():
        with refused(name, cause):
            read_volume(tmp_path / name)


def test_nifti_needs_no_simpleitk(tmp_path):
    path = save_nifti(tmp_path / "a.nii.gz", DATA)
    code = (
        "import pathlib, sys; from autoseg.volumes.io import read_volume;"
        "read_volume(pathlib.Path(sys.argv[1])); sys.exit('SimpleITK' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 0
