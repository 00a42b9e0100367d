"""PET as standardised uptake values (SUV) by body weight, so that patients are on one scale."""

import math
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from pydicom.valuerep import DT

from autoseg.progress import log
from autoseg.volumes.dicom.slices import Slice

HOUR_S, DAY_S = 3600, 86400
SHORT_LIVED_S = 4 * HOUR_S  # a half-life up to which the scan is within a day of the injection
GE_SCAN_START, PHILIPS_TO_SUV, PHILIPS_TO_BQML = 0x0009100D, 0x70531000, 0x70531009


def suv_factors(slices: list[Slice]) -> np.ndarray:
    """From each slice's values to SUV. Ones where the tags do not allow it, which is said."""
    try:
        return np.broadcast_to(_factors([one.header for one in slices]), len(slices))
    except (ValueError, TypeError) as error:
        log.warning(
            f"The PET series in {slices[0].path.parent} stays in its stored units, not SUV by "
            f"body weight: {error}. Export it again in Bq/ml, with its dose, weight and times."
        )
        return np.ones(len(slices))


def _factors(headers: list[Any]) -> np.ndarray | float:
    first = headers[0]
    units = first.get("Units")
    if (kind := first.get("SUVType") or "BW") != "BW" and units in ("GML", "CM2ML"):
        raise ValueError(f"its SUVType is {kind}")
    if units == "GML":
        return 1.0
    if units == "CNTS" and (to_suv := _private(first, "PHILIPS", PHILIPS_TO_SUV)):
        return float(to_suv)
    if units == "CNTS" and (to_bqml := _private(first, "PHILIPS", PHILIPS_TO_BQML)):
        return float(to_bqml) * _from_bqml(headers)
    if units != "BQML":
        raise ValueError(f"its Units are {units or 'not given'}")
    return _from_bqml(headers)


def _from_bqml(headers: list[Any]) -> np.ndarray:
    drug = _needed(headers[0], "RadiopharmaceuticalInformationSequence")[0]
    weight, dose = _positive(headers[0], "PatientWeight"), _positive(drug, "RadionuclideTotalDose")
    # Some scanners write grams for kilograms, and MBq for Bq. The ranges do not overlap.
    grams, becquerel = weight * (1e3 if weight < 1e3 else 1), dose * (1e6 if dose < 1e4 else 1)
    return grams / becquerel * 2 ** _half_lives(headers, drug)


def _half_lives(headers: list[Any], drug: Any) -> np.ndarray:
    """From the injection to the moment that the values stand for: one for all slices, or each's."""
    correction = _needed(headers[0], "DecayCorrection")
    if correction == "ADMIN":
        return np.zeros(1)
    half_life = _positive(drug, "RadionuclideHalfLife")
    short_lived = half_life <= SHORT_LIVED_S
    if short_lived and not drug.get("RadiopharmaceuticalStartDateTime"):
        injected = _moment(drug, "RadiopharmaceuticalStart")
    else:
        injected = _parse(_needed(drug, "RadiopharmaceuticalStartDateTime"))
    if correction == "NONE":
        moments = [_mean_activity(header, half_life) for header in headers]
    else:
        moments = [_scan_start(headers, half_life)]
    seconds = np.array([(moment - injected).total_seconds() for moment in moments])
    if short_lived:  # anonymisers shift some dates and not others
        seconds = (seconds + HOUR_S) % DAY_S - HOUR_S
    # A dynamic scan starts just before the injection.
    if not -1 < seconds.min() / half_life < 10:
        raise ValueError(f"its times put the scan {seconds.min() / 60:.0f} min after the injection")
    return seconds / half_life


def _scan_start(headers: list[Any], half_life: float) -> datetime:
    if start := _private(headers[0], "GE", GE_SCAN_START):
        return _parse(start)
    series = _moment(headers[0], "Series")
    timed = [header for header in headers if header.get("AcquisitionTime")]
    first = min(timed, key=lambda header: _moment(header, "Acquisition"), default=None)
    # A series that was made later, at a workstation, has the time of that.
    if first is None or series <= _moment(first, "Acquisition") + timedelta(seconds=1):
        return series
    offset = timedelta(milliseconds=float(_needed(first, "FrameReferenceTime")))
    return _mean_activity(first, half_life) - offset


def _mean_activity(header: Any, half_life: float) -> datetime:
    """When, during a slice's acquisition, the decaying activity was at its mean."""
    rate = math.log(2) / half_life
    decay = rate * _positive(header, "ActualFrameDuration") / 1000
    seconds = math.log(decay / -math.expm1(-decay)) / rate
    return _moment(header, "Acquisition") + timedelta(seconds=seconds)


def _moment(item: Any, prefix: str) -> datetime:
    date = item.get(f"{prefix}Date") or item.get("SeriesDate") or "20000101"
    return _parse(f"{date}{_needed(item, f'{prefix}Time')}")


def _parse(text: str) -> datetime:
    """As local time, which is what the tags without a zone are in."""
    moment = DT(text)
    return datetime.combine(moment.date(), moment.time())


def _needed(item: Any, key: str) -> Any:
    if (value := item.get(key)) in (None, "", []):
        raise ValueError(f"it has no {key}")
    return value


def _positive(item: Any, key: str) -> float:
    if not 0 < (value := float(_needed(item, key))) < math.inf:
        raise ValueError(f"its {key} is {value:g}")
    return value


def _private(header: Any, maker: str, tag: int) -> str:
    """As text, since a file may not say what type a maker's own tag has."""
    if tag not in header or not (header.get("Manufacturer") or "").upper().startswith(maker):
        return ""
    value = header[tag].value
    return (value.decode() if isinstance(value, bytes) else str(value or "")).strip("\0 ")
