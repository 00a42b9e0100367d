"""DICOM series and RT Structure Sets, written with plain pydicom."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

AXIAL = (1, 0, 0, 0, 1, 0)


def _item(**elements):
    item = Dataset()
    item.update(elements)
    return item


def _save(item, path):
    item.SOPInstanceUID = uid.generate_uid()
    item.file_meta = FileMetaDataset()
    item.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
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
        item = _item(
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
            **shared,
        )
        files.append(_save(item, folder / f"IM{shared['SeriesInstanceUID'][-4:]}{number}"))
    return shared, files


def rectangle(z, rows, columns):
    """The contour around these voxels (first, last + 1) of a default series, in LPS mm."""
    ys, xs = 20 + 0.8 * (np.array(rows) - 0.5), 10 + 0.5 * (np.array(columns) - 0.5)
    return [(xs[i], ys[j], 30 + 2 * z) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))]


def write_rtstruct(path, series, structures):
    """`structures` maps names to lists of contours."""
    frame = series["FrameOfReferenceUID"]
    referenced = _item(SeriesInstanceUID=series["SeriesInstanceUID"])
    study = _item(RTReferencedSeriesSequence=[referenced])
    item = _item(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[_item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            _item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for number, name in enumerate(structures, 1)
        ],
        ROIContourSequence=[
            _item(
                ReferencedROINumber=number,
                ContourSequence=[
                    _item(
                        ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                        ContourData=np.round(points, 4).ravel().tolist(),
                    )
                    for points in contours
                ],
            )
            for number, contours in enumerate(structures.values(), 1)
        ],
    )
    return _save(item, path)
