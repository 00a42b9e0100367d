"""A `.hdr` file with its voxels in an `.img`: a NIfTI pair, or Analyze 7.5 as SPM reads it."""

from pathlib import Path

from nibabel.nifti1 import Nifti1Header
from nibabel.spm2analyze import Spm2AnalyzeImage

from autoseg.volumes import nifti
from autoseg.volumes.checks import damaged
from autoseg.volumes.folders import image_file_of
from autoseg.volumes.volume import Volume


def read(path: Path) -> Volume:
    with nifti.opened(path) as stream:
        header = nifti.read_header(stream, path)
    if not (voxels := image_file_of(path)).is_file():
        raise damaged(path, f"its voxels belong in {voxels.name}, which is missing")
    if header["magic"] != header.pair_magic:
        header = _as_nifti(Spm2AnalyzeImage.from_filename(path))
    with nifti.opened(voxels) as stream:
        return nifti.read_voxels(header, stream, path, voxels, least_offset=0)


def read_labels(path: Path) -> Volume:
    return nifti.without_rounding(read(path))


def _as_nifti(image: Spm2AnalyzeImage) -> Nifti1Header:
    header, stored = Nifti1Header(endianness=image.header.endianness), image.dataobj
    header.set_data_shape(image.shape)
    header.set_data_dtype(image.get_data_dtype())
    header.set_slope_inter(stored.slope, stored.inter)
    header.set_qform(image.affine, "unknown")  # for pixdim
    header.set_sform(image.affine, "aligned")
    header["vox_offset"] = stored.offset
    return header
