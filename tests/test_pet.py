"""DICOM PET as SUV. Each series is made from known SUVs, by the physics run forwards."""

import math

import nibabel as nib
import numpy as np
import pytest

from autoseg.experiment_planning.converters.run import convert
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.experiment_planning.preprocess import preprocess
from autoseg.volumes.io import read_channels, read_volume
from tests.dicom_files import edited, item_of, rectangle, write_rtstruct, write_series

SUV = np.random.default_rng(0).uniform(0.2, 8, (4, 6, 7))
FLUORINE_S, ZIRCONIUM_S = 6586.2, 282276


def bqml(seconds, half_life=FLUORINE_S):
    """Of 300 MBq in 75 kg, so long after the injection."""
    return SUV * 300e6 / 75e3 * 0.5 ** (np.reshape(seconds, (-1, 1, 1)) / half_life)


def write_pet(folder, values, drug=(), **tags):
    given = {
        "RadionuclideTotalDose": 300e6,
        "RadionuclideHalfLife": FLUORINE_S,
        "RadiopharmaceuticalStartTime": "100000",
    }
    usual = {
        "Modality": "PT",
        "Units": "BQML",
        "DecayCorrection": "START",
        "PatientWeight": 75,
        "SeriesDate": "20200101",
        "SeriesTime": "110000",
        "AcquisitionTime": "110500",
        "RadiopharmaceuticalInformationSequence": [item_of(**given | dict(drug))],
    }
    slope = float(f"{values.max() / 60000:.3g}")
    # The writer stores values + 1024.
    tags = usual | {"RescaleIntercept": 0} | tags
    return write_series(folder, values - 1024, slopes=[slope] * len(values), **tags)


def started(text):
    return {"RadiopharmaceuticalStartDateTime": text}


@pytest.mark.parametrize(
    ("values", "drug", "tags"),
    [
        (bqml(3600), {}, {}),
        (bqml(3600), {"RadionuclideTotalDose": 300}, {"PatientWeight": 75000}),
        (bqml(0), {}, {"DecayCorrection": "ADMIN"}),
        (bqml(3600), started("19870605100000+0100"), {}),
        (bqml(3600), {"RadiopharmaceuticalStartTime": "233000"}, {"SeriesTime": "003000"}),
        (
            bqml(3 * 86400 + 3600, ZIRCONIUM_S),
            started("20191229100000") | {"RadionuclideHalfLife": ZIRCONIUM_S},
            {},
        ),
        (
            bqml(3600),
            {},
            {"SeriesTime": "150000", "FrameReferenceTime": 330e3, "ActualFrameDuration": 60000},
        ),
        (SUV, {}, {"Units": "GML"}),
    ],
)
def test_pet_is_read_as_suv(tmp_path, values, drug, tags):
    write_pet(tmp_path, values, drug, **tags)
    np.testing.assert_allclose(read_volume(tmp_path).data[0], SUV, atol=1e-3)


def test_slices_without_decay_correction_each_have_their_time(tmp_path):
    values = bqml([3630, 3630, 4230, 4230])
    _, files = write_pet(tmp_path, values, DecayCorrection="NONE", ActualFrameDuration=60000)
    for file, time in zip(files, ["110000", "110000", "111000", "111000"], strict=True):
        with edited(file) as item:
            item.AcquisitionTime = time
    np.testing.assert_allclose(read_volume(tmp_path).data[0], SUV, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "maker", "tag", "value", "tags"),
    [
        (SUV * 2000, "Philips", 0x70531000, b"0.0005", {"Units": "CNTS"}),
        (bqml(3600) * 4, "Philips", 0x70531009, b"0.25", {"Units": "CNTS"}),
        (bqml(3000), "GE MEDICAL SYSTEMS", 0x0009100D, b"20200101105000", {}),
    ],
)
def test_makers_own_tags_are_used(tmp_path, values, maker, tag, value, tags):
    for file in write_pet(tmp_path, values, Manufacturer=maker, **tags)[1]:
        with edited(file) as item:
            item.add_new(tag, "UN", value)
    np.testing.assert_allclose(read_volume(tmp_path).data[0], SUV, atol=1e-3)


@pytest.mark.parametrize(
    ("drug", "tags", "cause"),
    [
        ({}, {"PatientWeight": None}, "no PatientWeight"),
        ({"RadionuclideTotalDose": 0}, {}, "RadionuclideTotalDose is 0"),
        ({"RadionuclideHalfLife": ZIRCONIUM_S}, {}, "no RadiopharmaceuticalStartDateTime"),
        ({"RadiopharmaceuticalStartTime": "140000"}, {}, "after the injection"),
        ({}, {"Units": "PROPCNTS"}, "PROPCNTS"),
        ({}, {"Units": "GML", "SUVType": "LBM"}, "LBM"),
    ],
)
def test_without_the_tags_the_values_stay_and_the_cause_is_said(
    tmp_path, caplog, drug, tags, cause
):
    write_pet(tmp_path, bqml(3600), drug, **tags)
    np.testing.assert_allclose(read_volume(tmp_path).data[0], bqml(3600), atol=1)
    assert cause in caplog.text and str(tmp_path) in caplog.text


def test_a_converted_data_set_is_in_suv(tmp_path):
    series, _ = write_pet(tmp_path / "export/a", bqml(3600))
    write_rtstruct(tmp_path / "export/rs.dcm", series, {"a": [rectangle(1, (1, 3), (1, 3))]})
    folder = convert("dicom", tmp_path / "export", 1, root=tmp_path)
    found = nib.load(folder / "imagesTr/a_0000.nii.gz").get_fdata().T
    np.testing.assert_allclose(found, SUV, atol=1e-3)


@pytest.mark.parametrize(("hottest", "expected"), [(40, SUV), (60000, bqml(3600))])
def test_a_model_gets_pet_in_the_units_that_it_was_trained_on(tmp_path, hottest, expected):
    ct = np.random.default_rng(1).integers(-1000, 1000, SUV.shape)
    write_series(tmp_path / "ct", ct)
    write_pet(tmp_path / "pet", bqml(3600))
    channels = (Channel("CT", "window", -1000, 1000), Channel("PET", "log", 0, math.log1p(hottest)))
    preprocessing = Preprocessing(channels, (0, 1, 2), (2, 0.8, 0.5), reorient=False)
    image, _ = preprocess(read_channels([tmp_path / "ct", tmp_path / "pet"], 2), preprocessing)
    np.testing.assert_allclose(image, [ct, np.log1p(expected)], atol=1e-3)
