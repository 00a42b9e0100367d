"""nnU-Net's plans.json as autoseg's records. What cannot be followed exactly is refused."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Preprocessing
from autoseg.experiment_planning.preprocess import PICTURE_READER
from autoseg.records import parse

REORIENTS = {
    "SimpleITKIO": False,
    "NibabelIO": False,
    PICTURE_READER: False,
    "SimpleITKIOWithReorient": True,
    "NibabelIOWithReorient": True,
}
SCHEMES = {
    "CTNormalization": "window",
    "ZScoreNormalization": "zscore",
    "RescaleTo01Normalization": "rescale",
    "RGBTo01Normalization": "rgb",
    "NoNormalization": "none",
}
RESAMPLING_ORDERS = {"data": 3, "probabilities": 1}
SMALLEST_STD = 1e-8


def read_configuration(plans: Any, name: str, source: Path) -> dict[str, Any]:
    """One configuration with all that it inherits, and with an "architecture" even if it is old."""
    configuration: dict[str, Any] = {}
    unvisited = dict(plans["configurations"])  # so that a circle of inheritance ends
    parent: str | None = name
    while parent is not None:
        own = unvisited.pop(_one_of(unvisited, parent, "configuration", source))
        configuration, parent = own | configuration, own.get("inherits_from")
    if "architecture" not in configuration:
        configuration["architecture"] = _old_architecture(configuration)
    return configuration


def read_preprocessing(plans: Any, configuration: Any, dataset: Any, source: Path) -> Preprocessing:
    _one_of(["LabelManager"], plans.get("label_manager", "LabelManager"), "label_manager", source)
    _one_of(["DefaultPreprocessor"], configuration["preprocessor_name"], "preprocessor", source)
    first_mask = {"seg": 1} if configuration.get("previous_stage") else {}
    for kind, order in (RESAMPLING_ORDERS | first_mask).items():
        key = f"resampling_fn_{kind}"
        _one_of(["resample_data_or_seg_to_shape"], configuration[key], key, source)
        usual = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        _one_of([usual], configuration[f"{key}_kwargs"], f"{key}_kwargs", source)
    reader = _one_of(REORIENTS, plans["image_reader_writer"], "image_reader_writer", source)
    names = dataset["channel_names" if "channel_names" in dataset else "modality"].values()
    fields = {
        "channels": [_channel(plans, configuration, *each, source) for each in enumerate(names)],
        "transpose": plans["transpose_forward"],
        "spacing_mm": [None] * (3 - len(configuration["spacing"])) + configuration["spacing"],
        "reorient": REORIENTS[reader],
        "imported": reader,
    }
    return parse(Preprocessing, fields, source)


def _channel(plans: Any, configuration: Any, index: int, name: str, source: Path) -> dict[str, Any]:
    stored = configuration["normalization_schemes"][index]
    scheme = SCHEMES[_one_of(SCHEMES, stored, "normalization scheme", source)]
    if scheme != "window":
        masked = scheme == "zscore" and bool(configuration["use_mask_for_norm"][index])
        return {"name": name, "scheme": scheme, "masked": masked}
    key = "foreground_intensity_properties_per_channel"
    found = plans[key if key in plans else "foreground_intensity_properties_by_modality"][
        str(index)
    ]
    return {
        "name": name,
        "scheme": scheme,
        "low": found["percentile_00_5"],
        "high": found["percentile_99_5"],
        "mean": found["mean"],
        "std": max(found["std"], SMALLEST_STD),
        # A channel may be called CT only to get this scheme; fat and air show that it is in HU.
        "hounsfield": found.get("min", 0) < -50,
    }


def _old_architecture(configuration: Any) -> dict[str, Any]:
    """Plans before nnU-Net 2.3 list a few sizes, and leave the rest to its defaults."""
    dimensions, stages = len(configuration["patch_size"]), len(configuration["conv_kernel_sizes"])
    base, most = configuration["UNet_base_num_features"], configuration["unet_max_num_features"]
    plain = configuration["UNet_class_name"] == "PlainConvUNet"
    depths = "n_conv_per_stage" if plain else "n_blocks_per_stage"
    return {
        "network_class_name": configuration["UNet_class_name"],
        "arch_kwargs": {
            "n_stages": stages,
            "features_per_stage": [min(base * 2**stage, most) for stage in range(stages)],
            "kernel_sizes": configuration["conv_kernel_sizes"],
            "strides": configuration["pool_op_kernel_sizes"],
            depths: configuration["n_conv_per_stage_encoder"],
            "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
            "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
    }


def _one_of(known: Collection[Any], value: Any, what: str, source: Path) -> Any:
    if value not in known:
        raise InputError(
            f"{source} asks for the {what} {value}, but autoseg can follow only "
            f"{', '.join(map(str, known))}. Predict with nnU-Net itself."
        )
    return value
