"""What a NIfTI-1 or NIfTI-2 header says about geometry, and the header to write for a volume."""

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.orientations import aff2axcodes

from autoseg.errors import InputError
from autoseg.volumes.checks import check_affine, check_size, damaged
from autoseg.volumes.volume import REVERSE, Volume

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and microns; anything else is read as mm
SCANNER_CODE, TEMPLATE_CODES = 1, (3, 4, 5)  # Talairach, MNI and any other
# All that places the voxels. The rest describes a scan's values, and would mislead on a mask.
GEOMETRY_FIELDS = (
    "pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x",
    "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip


def read_shape(header: Nifti1Header, source: object) -> tuple[int, ...]:
    """(C, Z, Y, X). The channels may lie along the fourth axis, or the fifth as in a vector."""
    rank, *sizes = header["dim"].tolist()
    if not 1 <= rank <= 7 or min(sizes[:rank]) < 1:
        raise damaged(source, f"its header field dim is {[rank, *sizes]}")
    x, y, z, *others = sizes[:rank] + [1] * (7 - rank)
    if sum(size > 1 for size in others) > 1:
        raise InputError(
            f"{source} has the shape {tuple(sizes[:rank])}, but only one axis after {(x, y, z)} "
            "can hold channels. Save the volumes that are needed as a 3D or 4D file."
        )
    check_size((x, y, z), max(others), source)
    return max(others), z, y, x


def read_affine(header: Nifti1Header, source: object) -> np.ndarray:
    """From the sform if it is set, else the qform, else pixdim alone, as the standard has it."""
    sizes = np.array(read_shape(header, source)[:0:-1])
    chosen, *others = _forms(header, sizes, source)
    if others:
        # An sform to a template stretches the patient to fit it, so the scanner's sizes are true.
        registered = header["sform_code"] in TEMPLATE_CODES and header["qform_code"] == SCANNER_CODE
        chosen = _choose_form(chosen, others[0], sizes > 1, registered, source)
    return chosen @ REVERSE


def read_plain_affine(header: Nifti1Header, source: object) -> np.ndarray | None:
    """nibabel's, which knows no units and always prefers the sform. None if it must be ours."""
    if _mm_per_unit(header) == 1 and header["sform_code"] not in TEMPLATE_CODES:
        return None
    first, *_ = _forms(header, np.array(read_shape(header, source)[:0:-1]), source)
    first[:3] /= _mm_per_unit(header)
    return first @ REVERSE


def _mm_per_unit(header: Nifti1Header) -> float:
    return MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)


def _forms(header: Nifti1Header, sizes: np.ndarray, source: object) -> list[np.ndarray]:
    """Those that are set, the sform first, in mm."""
    with np.errstate(invalid="ignore"):  # a signalling NaN warns when it is widened
        pixdim = np.abs(header["pixdim"][1:4].astype(float))
        # Writers of 2D files leave the thickness of the one slice unset.
        pixdim[(sizes == 1) & ~(pixdim > 0)] = 1
        forms = {}
        if header["sform_code"] > 0:
            forms["sform (srow_x, srow_y, srow_z)"] = _sform(header, sizes)
        if header["qform_code"] > 0:
            forms["qform (quatern, qoffset, pixdim)"] = _qform(header, pixdim, source)
        forms = forms or {"pixdim": np.diag([*pixdim, 1])}
        for field, form in forms.items():
            form[:3] *= _mm_per_unit(header)
            check_affine(form, source, field)
    return list(forms.values())


def _sform(header: Nifti1Header, sizes: np.ndarray) -> np.ndarray:
    sform = header.get_sform()
    if sizes[2] == 1 and not sform[:3, 2].any():
        normal = np.cross(sform[:3, 0], sform[:3, 1])
        sform[:3, 2] = normal / np.linalg.norm(normal)
    return sform


def _qform(header: Nifti1Header, pixdim: np.ndarray, source: object) -> np.ndarray:
    vector = np.array([header[f"quatern_{part}"] for part in "bcd"], float)
    length = float(np.linalg.norm(np.clip(vector, -2, 2)))
    if not length < 1.001:
        raise damaged(source, f"the qform's quatern_b, c and d are {vector}, which is no rotation")
    # nibabel refuses what the standard allows: a qfac of 0, and a quaternion rounded past length 1.
    mended = header.copy()
    mended["pixdim"][:4] = -1 if header["pixdim"][0] < 0 else 1, *pixdim
    for part, value in zip("bcd", vector / max(length, 1), strict=True):
        mended[f"quatern_{part}"] = value
    return mended.get_qform()


def _choose_form(
    sform: np.ndarray, qform: np.ndarray, extended: np.ndarray, registered: bool, source: object
) -> np.ndarray:
    """The origins may differ, and a small rotation too: registration tools write such files."""
    s, q = sform[:3, :3], qform[:3, :3]
    s_size, q_size = np.linalg.norm(s, axis=0), np.linalg.norm(q, axis=0)
    # A qform cannot shear, so it may give the distance between slices, not the step along them.
    between = 1 / np.linalg.norm(np.linalg.inv(s), axis=1)
    resized = ((q_size > 1.005 * s_size) | (q_size < 0.995 * between))[extended].any()
    mirrored = extended.all() and np.linalg.det(s) * np.linalg.det(q) < 0
    rightward = (s[0] / s_size - q[0] / q_size)[extended]
    sides_differ = mirrored or np.linalg.norm(rightward) > 1
    if sides_differ or (resized and not registered):
        s_text, q_text = (
            f"axes {''.join(map(str, aff2axcodes(form)))} with voxels of "
            f"{' x '.join(f'{mm:.4g}' for mm in size)} mm"
            for form, size in ((sform, s_size), (qform, q_size))
        )
        raise InputError(
            f"{source} contradicts itself on {'left and right' if sides_differ else 'voxel size'}: "
            f"its sform gives {s_text}, and its qform {q_text}. Find out which is right, and set "
            "the other's code to 0."
        )
    return qform if resized else sform


def header_for(volume: Volume) -> Nifti1Header:
    """A header for unscaled `volume.data`, with the stored forms as they were if they still fit."""
    channels, *shape = volume.data.shape
    dims = shape[::-1] + [channels] * (channels > 1)
    old = volume.header
    if isinstance(old, Nifti1Header) and _describes(old, volume):
        header = Nifti2Header() if isinstance(old, Nifti2Header) else Nifti1Header()
        same_channels = read_shape(old, volume.name)[0] == channels
        header.set_data_shape(old.get_data_shape() if same_channels else dims)
        for field in GEOMETRY_FIELDS:
            header[field] = old[field]
    else:
        header = Nifti1Header() if max(dims) < 2**15 else Nifti2Header()
        header.set_data_shape(dims)
        header.set_xyzt_units("mm")
        affine = volume.affine @ REVERSE
        header.set_sform(affine, "scanner")
        directions = affine[:3, :3] / volume.spacing_mm[::-1]
        square = np.allclose(directions.T @ directions, np.eye(3), atol=1e-3)
        header.set_qform(affine, "scanner" if square else "unknown")
    header.set_data_dtype(volume.data.dtype)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)
    return header


def _describes(header: Nifti1Header, volume: Volume) -> bool:
    return read_shape(header, volume.name)[1:] == volume.shape and np.array_equal(
        read_affine(header, volume.name), volume.affine
    )
