"""The window or normalisation of each channel."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autoseg.experiment_planning.facts import SHARES
from autoseg.experiment_planning.fingerprint import Fingerprint
from autoseg.experiment_planning.normalise import AIR_BELOW_HU, AIR_HU, CT, FAT_BELOW_HU, is_ct
from autoseg.experiment_planning.plan import Channel, Scheme

UNKNOWN = "unknown"
MASKED_BELOW = 0.75  # of a scan's voxels left by the crop
# By the names that nnU-Net gives them.
BY_NAME: dict[str, Scheme] = {"nonorm": "none", "rescale_to_0_1": "rescale", "rgb_to_0_1": "rgb"}


def holds_air(fingerprint: Fingerprint, channel: int) -> bool:
    """Whether a labelled scan has values as low as air has in Hounsfield units."""
    cases = (facts for facts in fingerprint.cases.values() if channel < len(facts.ranges))
    return any(facts.ranges[channel][0] < AIR_BELOW_HU for facts in cases)


def channel_names(declared: Sequence[str] | None, fingerprint: Fingerprint) -> tuple[str, ...]:
    """As declared, with one spelling of CT. Without dataset.json, CT is known by its air."""
    if declared is not None:
        return tuple(CT if is_ct(name) else name for name in declared)
    counts = [len(facts.ranges) for facts in fingerprint.cases.values()]
    usual = max(set(counts), key=counts.count)
    return tuple(CT if holds_air(fingerprint, index) else UNKNOWN for index in range(usual))


def foreground_intensities(fingerprint: Fingerprint, channel: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and their weights, in which every case with any foreground counts the same."""
    rows = [facts.intensities[channel] for facts in fingerprint.cases.values() if facts.intensities]
    return np.ravel(rows), np.tile(SHARES / len(rows), len(rows))


def bare_channel(name: str, index: int, fingerprint: Fingerprint) -> Channel:
    """Its scheme and its unit, which need no labels."""
    if name == CT:
        # Scans that were cropped to an organ, or clipped to soft tissue, have fat but no air.
        hounsfield = holds_air(fingerprint, index) or all(
            facts.ranges[index][0] < FAT_BELOW_HU for facts in fingerprint.cases.values()
        )
        return Channel(name, "window", hounsfield=hounsfield)
    if {"pet", "suv"} & set(re.findall("[a-z]+", name.lower())):
        return Channel(name, "log")
    return Channel(name, BY_NAME.get(name.lower(), "zscore"))


def plan_channel(name: str, index: int, fingerprint: Fingerprint) -> tuple[Channel, str]:
    """The channel and the reason for it."""
    channel = bare_channel(name, index, fingerprint)
    values, weights = foreground_intensities(fingerprint, index)
    if channel.scheme == "window":
        values = np.maximum(values, AIR_HU)
        low, high = np.quantile(values, [0.005, 0.995], weights=weights, method="inverted_cdf")
        reason = "CT has a fixed scale: clipped to the foreground's 0.5 and 99.5 percentiles"
        if low == high:
            # Clipping to one value would leave nothing to see.
            ranges = np.maximum(
                [facts.ranges[index] for facts in fingerprint.cases.values()], AIR_HU
            )
            low, high = ranges.min(), ranges.max()
            reason = "CT whose foreground has one value: the whole range of the scans"
        return _windowed(channel, values, weights, low, high), reason
    if channel.scheme == "log":
        values = np.log1p(np.maximum(values, 0))
        reason = (
            "uptake has a fixed scale and a long tail: log(1 + x), up to the hottest foreground"
        )
        return _windowed(channel, values, weights, 0, values.max()), reason
    if channel.scheme != "zscore":
        return channel, "the channel's name asks for it"
    share = np.median([facts.cropped_share for facts in fingerprint.cases.values()])
    masked = bool(share < MASKED_BELOW)
    inside = f", inside the body, since the crop keeps only {share:.0%} of a scan" if masked else ""
    return replace(channel, masked=masked), f"no fixed scale: each scan's own z-score{inside}"


def _windowed(
    channel: Channel, values: np.ndarray, weights: np.ndarray, low: float, high: float
) -> Channel:
    high = high if high > low else low + 1
    mean = values @ weights
    # A foreground of nearly one value must not blow up the rest of the window.
    std = max(np.sqrt((values - mean) ** 2 @ weights), (high - low) / 16)
    mean, std = float(f"{mean:.5g}"), float(f"{std:.5g}")
    return replace(channel, low=float(low), high=float(high), mean=mean, std=std)


def close_to(earlier: Channel, channel: Channel) -> bool:
    """Whether a new window is so near the earlier one that it is not worth a new cache."""
    numbers = ("low", "high", "mean", "std")
    slack = (earlier.high - earlier.low) / 20
    return all(
        abs(value - getattr(channel, key)) <= slack
        if key in numbers
        else value == getattr(channel, key)
        for key, value in vars(earlier).items()
    )
