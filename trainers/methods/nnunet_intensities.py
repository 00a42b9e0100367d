"""nnU-Net's list of intensity augmentations, from batchgenerators."""

from collections.abc import Sequence

import numpy as np
from batchgenerators.transforms.abstract_transforms import Compose
from batchgenerators.transforms.color_transforms import (
    BrightnessMultiplicativeTransform,
    ContrastAugmentationTransform,
    GammaTransform,
)
from batchgenerators.transforms.noise_transforms import (
    GaussianBlurTransform,
    GaussianNoiseTransform,
)
from batchgenerators.transforms.resample_transforms import SimulateLowResolutionTransform


class IntensityTransforms:
    """`thick_slices` keeps the slice axis at its resolution; `masked` channels stay 0 outside."""

    def __init__(self, thick_slices: bool, masked: Sequence[int]) -> None:
        self.masked = list(masked)
        gamma = {"gamma_range": (0.7, 1.5), "per_channel": True, "retain_stats": True}
        self.transforms = Compose(
            [
                GaussianNoiseTransform((0, 0.1), p_per_sample=0.1),
                GaussianBlurTransform(
                    (0.5, 1.0), different_sigma_per_axis=True, p_per_channel=0.5, p_per_sample=0.2
                ),
                BrightnessMultiplicativeTransform((0.75, 1.25), p_per_sample=0.15),
                ContrastAugmentationTransform((0.75, 1.25), p_per_sample=0.15),
                SimulateLowResolutionTransform(
                    (0.5, 1.0),
                    per_channel=True,
                    p_per_channel=0.5,
                    order_downsample=0,
                    order_upsample=1,
                    p_per_sample=0.25,
                    ignore_axes=(0,) if thick_slices else None,
                ),
                GammaTransform(invert_image=True, p_per_sample=0.1, **gamma),
                GammaTransform(p_per_sample=0.3, **gamma),
            ]
        )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        outside = image[self.masked] == 0
        sample = image[:, 0] if image.shape[1] == 1 else image  # a slice goes in as a picture
        changed = self.transforms(data=sample[None])["data"].reshape(image.shape)
        changed[self.masked] *= ~outside
        return changed
