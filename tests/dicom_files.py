"""DICOM series and RT Structure Sets, written with plain pydicom."""

import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.dataset import FileMetaDataset

AXIAL, CORONAL = (1, 0, 0, 0, 1, 0), (1, 0, 0, 0, 0, -1)
REAL = Path(__file__).parents[2] / "shared/data/dicom-ct"
real = pytest.mark.skipif(not REAL.is_dir(), reason=f"needs the real series in {REAL}")


def item_of(**elements):
    item = Dataset()
    item.update(elements)
    return item


def _save(item, path):
    item.SOPInstanceUID = uid.generate_uid()
    item.file_meta = FileMetaDataset()
    item.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        item.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, hu, positions=None, orientation=AXIAL, slopes=None, **elements):
    """Rows are 0.8 mm apart and columns 0.5 mm. Names and instance numbers are out of order.

    Returns the elements that the slices share, and the files in the order of `hu`.
    """
    shared = {
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "Modality": "CT",
        **elements,
    }
    files = []
    for z, number in enumerate(np.random.default_rng(0).permutation(len(hu)).tolist()):
        slope = slopes[z] if slopes else 1
        position = positions[z] if positions is not None else (10, 20, 30 + 2 * z)
        item = item_of(
            SOPClassUID=uid.CTImageStorage,
            InstanceNumber=number,
            ImagePositionPatient=[round(float(mm), 5) for mm in position],
            ImageOrientationPatient=[round(float(cosine), 6) for cosine in orientation],
            PixelSpacing=[0.8, 0.5],
            Rows=hu.shape[1],
            Columns=hu.shape[2],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=0,
            RescaleSlope=slope,
            RescaleIntercept=-1024,
            PixelData=((hu[z] + 1024) / slope).astype("<u2").tobytes(),
        )
        item.update(shared)
        files.append(_save(item, folder / f"IM{shared['SeriesInstanceUID'][-8:]}{number}"))
    return shared, files


@contextmanager
def edited(path):
    item = dcmread(path)
    with warnings.catch_warnings(action="ignore"):
        yield item
        item.save_as(path)


def merge_into_enhanced(files, path):
    """One file with a frame for each of `files`, which are removed."""
    slices = [dcmread(file) for file in files]
    item = dcmread(files[0])
    item.SOPClassUID, item.NumberOfFrames = uid.EnhancedCTImageStorage, len(slices)
    item.PixelData = b"".join(one.PixelData for one in slices)

    def groups(one, **keys):
        made = item_of(**{group: [Dataset()] for group in keys})
        for group, moved in keys.items():
            for key in moved:
                made[group][0].add(one[key])
                item.pop(key, None)
        return made

    item.SharedFunctionalGroupsSequence = [
        groups(slices[0], PixelMeasuresSequence=["PixelSpacing"])
    ]
    item.PerFrameFunctionalGroupsSequence = [
        groups(
            one,
            PlanePositionSequence=["ImagePositionPatient"],
            PlaneOrientationSequence=["ImageOrientationPatient"],
            PixelValueTransformationSequence=["RescaleSlope", "RescaleIntercept"],
        )
        for one in slices
    ]
    for file in files:
        file.unlink()
    return _save(item, path)


def write_index(path):
    """A DICOMDIR, as Philips keeps one in each folder. Its class is only in the meta header."""
    item = item_of(FileSetID="", DirectoryRecordSequence=[])
    item.file_meta = FileMetaDataset()
    item.file_meta.MediaStorageSOPClassUID = uid.MediaStorageDirectoryStorage
    item.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    item.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    item.save_as(path, enforce_file_format=True)


def write_scout_and_report(scout_folder, report_folder, **elements):
    blank = np.zeros((2, 6, 6))
    kind = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_series(scout_folder, blank, [(0, 0, 0), (0, 9, 0)], CORONAL, ImageType=kind, **elements)
    for file in write_series(report_folder, blank, SOPClassUID=uid.SecondaryCaptureImageStorage)[1]:
        with edited(file) as item:
            del item.ImagePositionPatient, item.ImageOrientationPatient, item.PixelSpacing


def contour(z, voxels):
    """Through these (row, column) places of a default series, in LPS mm."""
    return [(10 + 0.5 * column, 20 + 0.8 * row, 30 + 2 * z) for row, column in voxels]


def rectangle(z, rows, columns):
    """The contour around these voxels (first, last + 1)."""
    corners = ((0, 0), (1, 0), (1, 1), (0, 1))
    return contour(z, [(rows[j] - 0.5, columns[i] - 0.5) for i, j in corners])


def write_rtstruct(path, series, structures):
    """`structures` maps names to lists of contours. Those of "isocentre" are points."""
    frame = series["FrameOfReferenceUID"]
    referenced = item_of(SeriesInstanceUID=series["SeriesInstanceUID"])
    study = item_of(RTReferencedSeriesSequence=[referenced])
    item = item_of(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            item_of(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item_of(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for number, name in enumerate(structures, 1)
        ],
        ROIContourSequence=[
            item_of(
                ReferencedROINumber=number,
                ContourSequence=[
                    item_of(
                        ContourGeometricType="POINT" if name == "isocentre" else "CLOSED_PLANAR",
                        ContourData=np.round(points, 4).ravel().tolist(),
                    )
                    for points in contours
                ],
            )
            for number, (name, contours) in enumerate(structures.items(), 1)
        ],
    )
    return _save(item, path)
