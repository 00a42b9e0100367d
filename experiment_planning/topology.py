"""nnU-Net's rule for where a U-Net pools and how large its kernels are."""

from collections.abc import Sequence

from autoseg.experiment_planning.plan import Shape

SMALLEST_MAP = 4  # voxels along a pooled axis at the bottleneck


def fit_topology(
    spacing: Sequence[float | None], patch: Sequence[int], max_levels: int | None = None
) -> tuple[Shape, tuple[Shape, ...], tuple[Shape, ...]]:
    """The patch rounded up to suit the network, and the kernel and the stride of each level.

    An axis is pooled once its voxels are less than twice the finest, so that they grow towards
    cubes. With no spacing along the first axis, or a patch one slice deep, the network is 2D.
    """
    flat = spacing[0] is None or patch[0] == 1
    voxel_mm = {axis: mm for axis, mm in enumerate(spacing) if mm and (axis > 0 or not flat)}
    size = {axis: patch[axis] for axis in voxel_mm}
    wide: set[int] = set()
    kernels, strides = [], [(1, 1, 1)]
    while len(strides) != max_levels:
        pooled = _finest({a: mm for a, mm in voxel_mm.items() if size[a] >= 2 * SMALLEST_MAP})
        if not pooled or (len(pooled) == 1 and size[min(pooled)] < 3 * SMALLEST_MAP):
            break
        wide |= _finest(voxel_mm)
        kernels.append(_on(wide, 3))
        strides.append(_on(pooled, 2))
        for axis in pooled:
            voxel_mm[axis] *= 2
            size[axis] = -(-size[axis] // 2)
    kernels.append(_on(set(voxel_mm), 3))
    return round_up((1 if flat else patch[0], *patch[1:]), strides), tuple(kernels), tuple(strides)


def divisors(strides: Sequence[Sequence[int]]) -> Shape:
    """What a patch must be a multiple of."""
    depth = height = width = 1
    for d, h, w in strides:
        depth, height, width = depth * d, height * h, width * w
    return depth, height, width


def round_up(patch: Sequence[int], strides: Sequence[Sequence[int]]) -> Shape:
    depth, height, width = (
        -(-size // step) * step for size, step in zip(patch, divisors(strides), strict=True)
    )
    return depth, height, width


def _finest(voxel_mm: dict[int, float]) -> set[int]:
    return {axis for axis, mm in voxel_mm.items() if mm / min(voxel_mm.values()) < 2}


def _on(axes: set[int], value: int) -> Shape:
    depth, height, width = (value if axis in axes else 1 for axis in range(3))
    return depth, height, width
