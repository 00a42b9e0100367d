import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn.functional import interpolate

from autoseg.experiment_planning.preprocess import Placement
from autoseg.inference import decode, sliding
from autoseg.inference.tiling import plan_tiles
from autoseg.volumes.orientation import IDENTITY
from tests.toy_models import toy_model


def whole_tile_network(x):
    """Depends on the whole tile and on the place in it, so every tile and weight shows."""
    return torch.cat([x - x.mean((2, 3, 4), keepdim=True), x.cumsum(3), x.cumsum(2) + 1], 1)


def naive_window(image, patch, step):
    """nnU-Net's rule in the plainest way: pad, add up under a Gaussian, divide, crop."""
    pads = [
        (max(0, p - n) // 2, (max(0, p - n) + 1) // 2)
        for p, n in zip(patch, image.shape, strict=True)
    ]
    padded = np.pad(image, pads)
    impulse = np.zeros(patch)
    impulse[tuple(p // 2 for p in patch)] = 1
    bell = ndimage.gaussian_filter(impulse, [p / 8 for p in patch], mode="constant", truncate=9)
    starts = [
        np.linspace(0, n - p, int(np.ceil((n - p) / (p * step))) + 1).round().astype(int)
        for n, p in zip(padded.shape, patch, strict=True)
    ]
    sums, weights = np.zeros((3, *padded.shape)), np.zeros(padded.shape)
    for corner in itertools.product(*map(np.unique, starts)):
        window = tuple(slice(c, c + p) for c, p in zip(corner, patch, strict=True))
        tile = torch.from_numpy(padded[window])[None, None]
        sums[:, *window] += whole_tile_network(tile)[0].numpy() * bell
        weights[window] += bell
    inside = (slice(low, low + n) for (low, _), n in zip(pads, image.shape, strict=True))
    return (sums / weights)[:, *inside]


def slide(image, batch=1, **fields):
    axes = plan_tiles(toy_model(**fields).card, image.shape)
    return sliding.slide(torch.as_tensor(image)[None], axes, whole_tile_network, 3, batch)


@pytest.mark.parametrize("seed", range(12))
def test_window_equals_a_naive_one(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=rng.integers(3, 22, 3)).astype(np.float32)
    patch = (int(rng.choice([1, 4, 8])), 8, int(rng.choice([6, 12])))
    overlap = float(rng.choice([0, 0.25, 0.5]))
    monkeypatch.setattr(sliding, "SLAB_BYTES", int(rng.integers(1, 6)) * image[0].nbytes * 3)
    slabs = slide(image, int(rng.integers(1, 6)), patch=patch, overlap=overlap)
    found = torch.cat(list(slabs), 1)
    np.testing.assert_allclose(found, naive_window(image, patch, 1 - overlap), atol=1e-4)


def test_large_sums_in_half_precision_stay_close(monkeypatch):
    image = np.random.default_rng(0).normal(size=(20, 20, 20)).astype(np.float32)
    monkeypatch.setattr(sliding, "FLOAT32_SUMS_BYTES", 0)
    found = torch.cat(list(slide(image)), 1)
    assert found.dtype == torch.float16
    np.testing.assert_allclose(found, naive_window(image, (8, 8, 8), 0.5), atol=0.02)


def test_slabs_leave_before_later_tiles_are_run(monkeypatch):
    monkeypatch.setattr(sliding, "SLAB_BYTES", 1)
    calls = []
    axes = plan_tiles(toy_model().card, (400, 8, 8))
    slabs = sliding.slide(torch.ones(1, 400, 8, 8), axes, lambda x: calls.append(1) or x, 1, 1)
    # Each tile moves on by four slices, so no more than a tile's depth is ever held.
    assert [len(calls) for _ in slabs][:392] == [1 + index // 4 for index in range(392)]


@pytest.mark.parametrize("size", range(1, 130, 7))
def test_larger_tiles_cover_the_axis_with_less_work(size):
    small, large = (
        plan_tiles(toy_model(tile=tile).card, (size, 8, 8))[0] for tile in (None, (41, 8, 8))
    )
    assert 8 <= large.tile <= 41
    assert large.tile % 2 == 0
    assert large.starts[0] == 0
    assert large.starts[-1] == max(0, size - large.tile)
    assert all(b - a <= large.tile - 4 for a, b in itertools.pairwise(large.starts))
    assert large.tile * len(large.starts) <= small.tile * len(small.starts)


@pytest.mark.parametrize("seed", range(8))
def test_resampling_in_slabs_equals_resampling_at_once(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(4, 20, 3).tolist())
    crop = tuple(slice(0, size) for size in shape)
    placement = Placement(IDENTITY, shape, crop, (1, 1, 1), tuple(rng.uniform(0.7, 2, 3)))
    logits = torch.from_numpy(rng.normal(size=(3, *placement.shape))).float()
    monkeypatch.setattr(decode, "PIECE_BYTES", int(rng.integers(1, 9000)))
    found = torch.full((3, *shape), torch.nan)
    for piece, part in decode.resample_slabs(logits.split(int(rng.integers(1, 5)), 1), placement):
        found[:, piece] = part
    expected = interpolate(logits[None], shape, mode="trilinear")[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_sums_and_resampling_stay_on_the_device_of_the_image():
    crop = (slice(0, 40), slice(0, 30), slice(0, 20))
    placement = Placement(IDENTITY, (40, 30, 20), crop, (1, 1, 1), (2, 2, 2))
    axes = plan_tiles(toy_model().card, placement.shape)
    image = torch.empty(1, *placement.shape, device="meta")
    pieces = decode.resample_slabs(sliding.slide(image, axes, lambda x: x, 1, 2), placement)
    assert {part.device.type for _, part in pieces} == {"meta"}
