import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from autoseg.volumes.io import (
    as_volume,
    image_like,
    read_channels,
    read_labels,
    read_volume,
    write_like,
)
from tests.refusal import refused

DATA = np.random.default_rng(0).integers(-1000, 1000, (7, 6, 5)).astype(np.int16)  # (X, Y, Z)
AFFINE = nib.affines.from_matvec(
    Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix() * (-0.7, 0.9, 2.5), (10, -20, 30)
)
SHEARED = AFFINE @ nib.affines.from_matvec([[1, 0, 0], [0, 1, 1.0], [0, 0, 1]])  # by 20 degrees
RGB = np.dtype([(colour, "u1") for colour in "RGB"])


def store(path, data=DATA, sform=AFFINE, qform=AFFINE, kind=nib.Nifti1Header, order="<", **fields):
    """Header and voxels byte for byte, since nibabel's writer would mend the fields."""
    header = kind(endianness=order)
    header.set_data_shape(data.shape)
    header.set_data_dtype(data.dtype)
    header.set_qform(qform, 0 if qform is None else 1)
    header.set_sform(sform, 0 if sform is None else 2)
    header["vox_offset"] = header.single_vox_offset
    stored = data.astype(header.get_data_dtype()).tobytes("F")
    for key, value in fields.items():
        header[key] = value
    padding = max(4, min(int(np.nan_to_num(header["vox_offset"])), 9999) - header.sizeof_hdr)
    content = header.binaryblock + bytes(padding) + stored
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


def scaled(affine, factor):
    return np.diag([factor, factor, factor, 1]) @ affine


SAME = {
    "plain": {},
    "nifti2": {"kind": nib.Nifti2Header},
    "big endian": {"order": ">"},
    "big endian nifti2": {"order": ">", "kind": nib.Nifti2Header, "data": DATA.astype("f4")},
    "float64": {"data": DATA.astype("f8")},
    "int64": {"data": DATA.astype("i8")},
    "scaled": {"data": (2 * DATA + 2048).astype("u2"), "scl_slope": 0.5, "scl_inter": -1024},
    "slope 0": {"scl_slope": 0, "scl_inter": 5},
    "slope NaN": {"scl_slope": np.nan, "scl_inter": 5},
    "intercept NaN": {"scl_slope": 1, "scl_inter": np.nan},
    "trailing axis": {"data": DATA[..., None]},
    "junk past the rank": {"dim": [3, 7, 6, 5, 0, 9, -1, 0]},
    "only qform": {"sform": None},
    "only sform": {"qform": None},
    "qform elsewhere": {"qform": nib.affines.from_matvec(np.eye(3), (10, 0, 0)) @ AFFINE},
    "metres": {"sform": scaled(AFFINE, 1e-3), "qform": scaled(AFFINE, 1e-3), "xyzt_units": 9},
    "microns": {"sform": None, "qform": scaled(AFFINE, 1e3), "xyzt_units": 3},
    "padding": {"vox_offset": 1024},
    "offset 0": {"vox_offset": 0},
}


@pytest.mark.parametrize("name", ["a.nii", "é b.1.NII.GZ"])
@pytest.mark.parametrize("change", SAME)
def test_valid_spellings_of_a_scan_read_the_same(tmp_path, change, name):
    volume = read_volume(store(tmp_path / name, **SAME[change]))
    np.testing.assert_array_equal(volume.data, DATA.T[None])
    np.testing.assert_allclose(volume.affine, AFFINE[:, [2, 1, 0, 3]], atol=1e-4)
    assert volume.data.dtype.isnative


@pytest.mark.parametrize("change", [*SAME, "sheared", "no form", "2D"])
def test_a_mask_has_its_scans_geometry_and_nothing_else(tmp_path, change):
    more = {
        "sheared": {"sform": SHEARED},
        "no form": {"sform": None, "qform": None},
        "2D": {"data": DATA[..., 0]},
    }
    fields = (SAME | more)[change] | {"cal_max": 3000, "intent_code": 5, "descrip": "a name"}
    like = read_volume(store(tmp_path / "a.nii", **fields))
    mask = np.where(like.data[0] > 0, 300, 0)
    write_like(mask, like, tmp_path / "mask.nii.gz")
    written = nib.load(tmp_path / "mask.nii.gz")
    with (tmp_path / "a.nii").open("rb") as stream:
        stored = type(written.header)(stream.read(written.header.sizeof_hdr), check=False)
    assert written.shape == stored.get_data_shape()
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(*(getattr(h, form)(coded=True) for h in (written.header, stored)))
    assert (written.dataobj.slope, written.dataobj.inter) == (1, 0)
    assert [written.header[key] for key in ("cal_max", "intent_code", "descrip")] == [0, 0, b""]
    assert written.get_data_dtype() == np.uint16
    np.testing.assert_array_equal(np.squeeze(written.dataobj).T, np.squeeze(mask))


def test_extensions_are_skipped_and_not_inherited(tmp_path):
    image = nib.Nifti1Image(DATA, AFFINE)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"private" * 99))
    nib.save(image, tmp_path / "a.nii.gz")
    volume = read_volume(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(volume.data[0], DATA.T)
    write_like(volume.data[0] > 0, volume, tmp_path / "mask.nii")
    assert b"private" not in (tmp_path / "mask.nii").read_bytes()


def test_with_no_form_the_standard_reads_pixdim(tmp_path):
    path = store(tmp_path / "a.nii", sform=None, qform=None, pixdim=[0, 0.5, 2, 3, 0, 0, 0, 0])
    np.testing.assert_array_equal(
        read_volume(path).affine[:, [2, 1, 0, 3]], np.diag([0.5, 2, 3, 1])
    )


def test_a_qfac_of_0_and_a_rounded_quaternion_agree_with_simpleitk(tmp_path):
    fields = {"pixdim": [0, 1, 2, 3, 0, 0, 0, 0], "quatern_b": 0.70711, "quatern_c": 0.70711}
    path = store(tmp_path / "a.nii", sform=None, qform=np.eye(4), **fields)
    expected = as_volume(sitk.ReadImage(path)).affine
    np.testing.assert_allclose(read_volume(path).affine, expected, atol=1e-3)


@pytest.mark.parametrize("qform", [None, AFFINE, SHEARED])
def test_a_sheared_sform_is_kept(tmp_path, qform):
    volume = read_volume(store(tmp_path / "a.nii", sform=SHEARED, qform=qform))
    np.testing.assert_allclose(volume.affine, SHEARED[:, [2, 1, 0, 3]], atol=1e-5)


@pytest.mark.parametrize("layout", ["4D", "vector", "RGB"])
def test_channels_in_one_file(tmp_path, layout):
    channels = np.random.default_rng(0).integers(0, 255, (7, 6, 5, 3), np.uint8)
    data = {"4D": channels, "vector": channels[..., None, :], "RGB": channels.view(RGB)[..., 0]}
    path = store(tmp_path / "a.nii", data[layout])
    volume = read_channels([path], 3)
    np.testing.assert_array_equal(volume.data, channels.T)
    write_like(volume.data[0], volume, tmp_path / "mask.nii")
    assert nib.load(tmp_path / "mask.nii").shape == (7, 6, 5)
    with refused(path, (7, 6, 5, 3), (7, 6, 5)):
        read_channels([path], 1)
    with refused(path, (7, 6, 5, 3), (7, 6, 5)):
        read_labels(path)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"qform": np.diag([-1, 1, 1, 1]) @ AFFINE}, ["left and right", "LAS", "RAS"]),
        ({"qform": np.diag([-1, -1, 1, 1]) @ AFFINE}, ["left and right", "LAS", "RPS"]),
        ({"qform": scaled(AFFINE, 2)}, ["voxel size", "0.7 x 0.9 x 2.5", "1.4 x 1.8 x 5"]),
        ({"sform": AFFINE * (1, 0, 1, 1)}, ["srow", "zero"]),
        ({"srow_y": [0, np.nan, 0, 0]}, ["srow", "NaN"]),
        ({"sform": AFFINE[:, [0, 0, 2, 3]]}, ["srow", "one plane"]),
        ({"sform": None, "quatern_b": np.nan}, ["quatern"]),
        ({"sform": None, "qoffset_x": np.inf}, ["qoffset"]),
        ({"sform": None, "qform": None, "pixdim": [1, 1, 0, 1, 1, 1, 1, 1]}, ["pixdim"]),
        ({"dim": [3, 7, -6, 5, 1, 1, 1, 1]}, ["dim", "-6"]),
        ({"dim": [5, 7, 1, 1, 6, 5, 1, 1]}, ["(7, 1, 1, 6, 5)"]),
        ({"datatype": 77}, ["datatype", "77"]),
        ({"datatype": 2}, ["uint8", "bitpix 16"]),
        ({"magic": "ni1"}, ["magic"]),
        ({"vox_offset": np.nan}, ["vox_offset"]),
        ({"data": DATA.astype("c8")}, ["complex64"]),
        ({"data": np.where(np.arange(210).reshape(7, 6, 5) < 4, -np.inf, 0)}, ["4 infinite"]),
        ({"data": DATA * np.nan}, ["NaN", "210"]),
    ],
)
def test_faulty_headers_and_values_are_refused(tmp_path, fields, named):
    with refused("a.nii", *named):
        read_volume(store(tmp_path / "a.nii", **fields))


@pytest.mark.parametrize(("size", "named"), [(30_000, "2,147,483,648"), (1200, "truncated")])
def test_a_huge_header_is_refused_before_memory_is_asked_for(tmp_path, size, named):
    path = store(tmp_path / "a.nii.gz", dim=[3, size, size, size, 1, 1, 1, 1])
    tracemalloc.start()
    with refused(path, size, named):
        read_volume(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    path = store(tmp_path / name)
    content = path.read_bytes()
    for length in [*range(0, len(content), 37), len(content) - 8, len(content) - 1]:
        path.write_bytes(content[:length])
        with refused(path):
            read_volume(path)


def test_a_bad_checksum_is_refused(tmp_path):
    path = store(tmp_path / "a.nii.gz")
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    with refused(path, "CRC"):
        read_volume(path)


def test_nan_reads_as_0_without_changing_the_callers_array(tmp_path):
    data = np.where(DATA > 0, DATA, np.nan)
    for volume in (
        read_volume(store(tmp_path / "a.nii", data)),
        as_volume(nib.Nifti1Image(data, AFFINE)),
    ):
        np.testing.assert_array_equal(volume.data[0], np.maximum(DATA.T, 0))
    assert np.isnan(data).any()


@pytest.mark.parametrize("error", [-2e-5, 3e-5, -1e-3])
def test_float_labels_are_rounded(tmp_path, error):
    labels = read_labels(store(tmp_path / "a.nii", (DATA % 3 + error).astype("f4")))
    np.testing.assert_array_equal(labels.data[0], DATA.T % 3)
    assert labels.data.dtype == np.uint8


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf, -1, 1e12])
def test_labels_that_are_no_whole_numbers_are_refused(tmp_path, value):
    with refused("a.nii", f"{value:g}"):
        read_labels(store(tmp_path / "a.nii", np.where(DATA > 0, value, 1.0)))


@pytest.mark.parametrize("highest", [2, 7, 117])
def test_labels_that_nibabel_scaled_into_bytes_come_back(tmp_path, highest):
    labels = DATA % (highest + 1)
    labels[0, 0, :2] = 0, highest
    nib.save(nib.Nifti1Image(labels.astype(float), AFFINE, dtype="u1"), tmp_path / "a.nii")
    assert nib.load(tmp_path / "a.nii").dataobj.slope < 1
    np.testing.assert_array_equal(read_labels(tmp_path / "a.nii").data[0], labels.T)


@pytest.mark.parametrize("values", [(0, 0.5, 1), (0, 1, 2, 300, 1000)])
def test_scaled_bytes_that_do_not_tell_their_labels_are_refused(tmp_path, values):
    labels = np.array(values, float)[DATA % len(values)]
    nib.save(nib.Nifti1Image(labels, AFFINE, dtype="u1"), tmp_path / "a.nii")
    with refused("a.nii", "whole numbers"):
        read_labels(tmp_path / "a.nii")


@pytest.mark.parametrize(
    "fields", [{"sform": np.diag([1.08, 1.05, 1.12, 1]) @ AFFINE, "sform_code": 4}, SAME["microns"]]
)
def test_a_mask_saved_with_nibabels_affine_fits_its_scan(tmp_path, fields):
    scan = read_volume(store(tmp_path / "a.nii", **fields))
    np.testing.assert_allclose(scan.affine, AFFINE[:, [2, 1, 0, 3]], atol=1e-4)
    nib.save(nib.Nifti1Image(DATA % 3, nib.load(tmp_path / "a.nii").affine), tmp_path / "mask.nii")
    np.testing.assert_array_equal(read_labels(tmp_path / "mask.nii", scan).data[0], DATA.T % 3)


def test_a_nibabel_image_comes_back_as_one():
    image = nib.Nifti2Image(DATA, SHEARED)
    mask = image_like(as_volume(image).data[0] > 0, image)
    assert isinstance(mask, nib.Nifti2Image)
    np.testing.assert_array_equal(mask.affine, SHEARED)
    np.testing.assert_array_equal(mask.dataobj, DATA > 0)
    with refused("ndarray", "nibabel"):
        as_volume(DATA)
