"""nnU-Net's model folders, written here from the description of their format."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from skimage.transform import resize

from autoseg.cli import predict as predict_command
from autoseg.errors import InputError
from autoseg.inference.card import Choices
from autoseg.inference.folder import load_model, load_models, save_model
from autoseg.inference.predictor import Predictor
from autoseg.volumes.io import as_volume
from tests.synthetic import save_nifti
from tests.toy_models import CPU, Trap, edit_json, voxels

BLOCKS = {
    "encoder.stages.0.0.convs.0": (4, 1),
    "encoder.stages.1.0.convs.0": (8, 4),
    "decoder.stages.0.convs.0": (4, 8),
}
BASE = "configurations.base"


def random_weights(dimensions, channels=1):
    shapes = {
        "decoder.transpconvs.0.weight": (8, 4, *[2] * dimensions),
        "decoder.transpconvs.0.bias": (4,),
        "decoder.seg_layers.0.weight": (3, 4, *[1] * dimensions),
        "decoder.seg_layers.0.bias": (3,),
    }
    for block, (outputs, inputs) in BLOCKS.items():
        shapes[f"{block}.conv.weight"] = (outputs, inputs, *[3] * dimensions)
        shapes |= {
            f"{block}.{key}": (outputs,) for key in ("conv.bias", "norm.weight", "norm.bias")
        }
    shapes[f"{next(iter(BLOCKS))}.conv.weight"] = (4, channels, *[3] * dimensions)
    generator = torch.Generator().manual_seed(0)
    weights = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    # Large biases would give one class nearly every voxel, and any two masks would agree.
    return {key: value / 20 if key.endswith("bias") else value for key, value in weights.items()}


def forward(weights, x):
    conv, up = (F.conv3d, F.conv_transpose3d) if x.ndim == 5 else (F.conv2d, F.conv_transpose2d)

    def pair(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def block(name, x, stride=1):
        x = conv(x, *pair(f"{name}.conv"), stride, 1)
        return F.leaky_relu(F.instance_norm(x, None, None, *pair(f"{name}.norm")), 0.01)

    first, second, last = BLOCKS
    skip = block(first, x)
    risen = up(block(second, skip, 2), *pair("decoder.transpconvs.0"), 2)
    return conv(block(last, torch.cat([risen, skip], 1)), *pair("decoder.seg_layers.0"))


def write_model(folder, dimensions=3, **checkpoint):
    resampling = {"is_seg": False, "order_z": 0, "force_separate_z": None}
    base = {
        "spacing": [1.5, 1.0, 1.25][-dimensions:],
        "patch_size": [12, 16, 16][-dimensions:],
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "preprocessor_name": "DefaultPreprocessor",
        "resampling_fn_data": "resample_data_or_seg_to_shape",
        "resampling_fn_data_kwargs": {**resampling, "order": 3},
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": {**resampling, "order": 1},
        "resampling_fn_seg": "resample_data_or_seg_to_shape",
        "resampling_fn_seg_kwargs": {**resampling, "order": 1, "is_seg": True},
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": {
                "n_stages": 2,
                "features_per_stage": [4, 8],
                "kernel_sizes": [[3] * dimensions] * 2,
                "strides": [[1] * dimensions, [2] * dimensions],
                "n_conv_per_stage": [1, 1],
                "n_conv_per_stage_decoder": [1],
                "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
                "conv_bias": True,
                "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "nonlin": "torch.nn.LeakyReLU",
            },
        },
    }
    intensities = {"mean": 20, "std": 90, "percentile_00_5": -150, "percentile_99_5": 180}
    plans = {
        "transpose_forward": [1, 0, 2],
        "image_reader_writer": "SimpleITKIO",
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {"base": base, "child": {"inherits_from": "base"}},
    }
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "a": 1, "b": 2}}
    (folder / "fold_0").mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    usual = {
        "network_weights": random_weights(dimensions),
        "init_args": {"configuration": "child"},
        "trainer_name": "nnUNetTrainer_250epochs",
        "inference_allowed_mirroring_axes": (0, 1),
        "logging": {"mean_fg_dice": [np.float32(0.5)]},
        "_best_ema": np.float64(0.5),
    }
    torch.save(usual | checkpoint, folder / "fold_0/checkpoint_final.pth")
    return folder


@pytest.mark.parametrize("dimensions", [3, 2])
def test_probabilities_follow_nnunets_own_steps(tmp_path, dimensions):
    """The scan is stored mirrored and has a margin of zeros; it resamples to exactly one patch."""
    inner = np.random.default_rng(0).normal(0, 100, (8, 9, 10)).astype(np.float32)
    scan = nib.Nifti1Image(np.pad(inner, 2).T, np.diag([-2.0, 2, -2, 1]))
    shape = (12 if dimensions == 3 else 9, 16, 16)
    image = (inner.transpose(1, 0, 2).clip(-150, 180) - 20) / 90
    image = torch.from_numpy(resize(image, shape, 3, "edge", anti_aliasing=False))
    weights = random_weights(dimensions)
    if dimensions == 3:
        logits = forward(weights, image[None, None])
    else:
        logits = forward(weights, image[:, None]).transpose(0, 1)[None]
    expected = F.interpolate(logits, (9, 8, 10), mode="trilinear")[0].softmax(0).transpose(1, 2)

    model = load_model(write_model(tmp_path, dimensions))
    found = Predictor(model, CPU, mirror=False).probabilities(as_volume(scan))
    np.testing.assert_allclose(found[:, 2:-2, 2:-2, 2:-2], expected, atol=1e-3)
    assert model.card.mirror_axes == {3: (0, 1), 2: (1, 2)}[dimensions]


def test_older_plans_describe_the_same_network(tmp_path):
    new = load_model(write_model(tmp_path)).card
    plans = json.loads((tmp_path / "plans.json").read_text())
    base = plans["configurations"]["base"]
    arguments = base.pop("architecture")["arch_kwargs"]
    base |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 320,
        "conv_kernel_sizes": arguments["kernel_sizes"],
        "pool_op_kernel_sizes": arguments["strides"],
        "n_conv_per_stage_encoder": [1, 1],
        "n_conv_per_stage_decoder": [1],
    }
    (tmp_path / "plans.json").write_text(json.dumps(plans))
    assert load_model(tmp_path).card == new


def write_postprocessing(folder):
    results = folder / "crossval_results_folds_0"
    results.mkdir()
    steps = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"] * 2,
        "postprocessing_kwargs": [{"labels_or_regions": [1, 2]}, {"labels_or_regions": 2}],
    }
    (results / "postprocessing.json").write_text(json.dumps(steps))


def test_mirroring_and_postprocessing_are_taken_over(tmp_path):
    write_postprocessing(write_model(tmp_path))
    assert load_model(tmp_path).card.choices == Choices(True, ((1, 2), (2,)))


def test_another_checkpoint_is_read_only_when_named(tmp_path):
    final = write_model(tmp_path) / "fold_0/checkpoint_final.pth"
    final.rename(final.with_name("checkpoint_best.pth"))
    with pytest.raises(InputError, match=r"checkpoint_final\.pth"):
        load_model(tmp_path)
    assert len(load_models(tmp_path, checkpoint="checkpoint_best.pth")) == 1


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("image_reader_writer", "Tiff3DIO", "Tiff3DIO"),
        ("transpose_forward", [0, 0, 1], "transpose"),
        (f"{BASE}.inherits_from", "child", "configuration child"),
        (f"{BASE}.normalization_schemes", ["Mine"], "Mine"),
        (f"{BASE}.resampling_fn_data", "resample_torch_fornnunet", "resample_torch"),
        (f"{BASE}.resampling_fn_data_kwargs.order", 1, "resampling_fn_data_kwargs"),
        (f"{BASE}.architecture.network_class_name", "a.Primus", "Primus"),
        (f"{BASE}.architecture.arch_kwargs.nonlin", "os.system", "system"),
        (f"{BASE}.architecture.arch_kwargs.features_per_stage", [10**5, 10**5], "does not fit"),
        (f"{BASE}.spacing", None, "not as nnU-Net v2 writes"),
    ],
)
def test_plans_that_cannot_be_followed_exactly_are_refused(tmp_path, key, value, message):
    edit_json(write_model(tmp_path) / "plans.json", key, value)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_a_trainer_with_a_network_of_its_own_is_refused(tmp_path):
    weights = random_weights(3) | {f"{block}.norm.running_mean": torch.zeros(4) for block in BLOCKS}
    with pytest.raises(InputError, match="a trainer that builds its own network"):
        load_model(write_model(tmp_path, trainer_name="nnUNetTrainerBN", network_weights=weights))


def test_a_checkpoint_with_objects_or_cut_short_is_refused_unrun(tmp_path):
    path = write_model(tmp_path, logging=Trap(tmp_path / "ran")) / "fold_0/checkpoint_final.pth"
    with pytest.raises(InputError, match=r"checkpoint_final\.pth holds pickled objects"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"checkpoint_final\.pth is cut short"):
        load_model(tmp_path)


def noise(*shape):
    return np.random.default_rng(0).normal(0, 100, shape).astype(np.float32)


def predict(model, scans, output):
    return predict_command.main(f"-m {model} -i {scans} -o {output} --no-tta".split())


def resized(array, shape, order, thick=None):
    """Slice by slice across the axis `thick`, which then takes the nearest slice."""
    if thick is None:
        return resize(array, shape, order, "edge", anti_aliasing=False)
    slices = [resized(part, np.delete(shape, thick), order) for part in np.rollaxis(array, thick)]
    return resized(np.stack(slices, thick), shape, 0)


def by_the_book(scan, thick_there=None, thick_back=None, coarse=None):
    """The mask of a scan that resamples to exactly one patch, for plans with no transpose."""
    channels = [resized((scan.clip(-150, 180) - 20) / 90, (12, 16, 16), 3, thick_there)]
    channels += [] if coarse is None else [coarse == 1, coarse == 2]
    image = torch.tensor(np.stack(channels), dtype=torch.float32)
    logits = forward(random_weights(3, len(channels)), image[None])[0].numpy()
    return np.argmax([resized(each, scan.shape, 1, thick_back) for each in logits], 0)


def write_model_at(folder, spacing, **checkpoint):
    edit_json(write_model(folder, **checkpoint) / "plans.json", "transpose_forward", [0, 1, 2])
    edit_json(folder / "plans.json", f"{BASE}.spacing", spacing)
    return folder


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setenv("AUTOSEG_PRECISION", "float32")


@pytest.mark.parametrize("ending", [".nii.gz", ".mha"])
def test_slices_of_three_pixels_are_not_thick_at_any_tilt(tmp_path, ending):
    model, scan = write_model_at(tmp_path / "model", [2, 1.25, 1.25]), noise(8, 20, 20)
    image = sitk.GetImageFromArray(scan)
    image.SetSpacing((1, 1, 3))
    for number, degrees in enumerate(np.random.default_rng(0).uniform(-15, 15, (8, 3))):
        image.SetDirection(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix().ravel())
        sitk.WriteImage(image, tmp_path / f"{number}{ending}")
    assert predict(model, tmp_path, tmp_path / "out") == 0
    masks = [sitk.ReadImage(tmp_path / f"out/{number}{ending}") for number in range(8)]
    expected = by_the_book(scan)
    assert min((sitk.GetArrayFromImage(mask) == expected).mean() for mask in masks) > 0.998


def test_logits_go_back_across_the_thick_slices_of_the_model(tmp_path):
    model, scan = write_model_at(tmp_path / "model", [4, 1, 1]), noise(40, 20, 4)
    assert (
        predict(model, save_nifti(tmp_path / "a.nii", scan, (1.2, 0.8, 4)), tmp_path / "out") == 0
    )
    assert (voxels(tmp_path / "out/a.nii") == by_the_book(scan, 2, 0)).mean() > 0.998


def test_a_fine_tuned_model_keeps_to_the_thick_slices_of_the_scan(tmp_path):
    model, scan = load_model(write_model_at(tmp_path / "model", [4, 1, 1])), noise(40, 20, 4)
    save_model(tmp_path / "tuned", model.card, model.networks[0])
    edit_json(tmp_path / "tuned/model.json", "preprocessing.imported", True)
    path = save_nifti(tmp_path / "a.nii", scan, (1.2, 0.8, 4))
    assert predict(tmp_path / "tuned", path, tmp_path / "out") == 0
    assert (voxels(tmp_path / "out/a.nii") == by_the_book(scan, 2, 2)).mean() > 0.998


@pytest.mark.parametrize(
    ("reader", "unit", "size"),
    [("SimpleITKIO", "micron", 1000), ("NibabelIO", "micron", 1), ("NaturalImage2DIO", "mm", 0.3)],
)
def test_voxel_sizes_are_those_that_the_models_reader_gives(tmp_path, reader, unit, size):
    edit_json(write_model_at(tmp_path, [1, 1, 1]) / "plans.json", "image_reader_writer", reader)
    image = nib.Nifti1Image(noise(12, 16, 16).T, np.diag([size, size, size, 1]))
    image.header.set_xyzt_units(unit)
    mask = Predictor(load_model(tmp_path), CPU, mirror=False).segment(as_volume(image))
    assert (mask == by_the_book(noise(12, 16, 16))).mean() > 0.998


@pytest.mark.parametrize("place", ["T__P__cascade/previous_stage", "T__P__lowres"])
def test_a_cascade_gets_its_first_mask_without_postprocessing(tmp_path, place):
    weights, scan = random_weights(3, channels=3), noise(12, 16, 16)
    cascade = write_model_at(tmp_path / "T__P__cascade", [1, 1, 1], network_weights=weights)
    edit_json(cascade / "plans.json", f"{BASE}.previous_stage", "lowres")
    write_postprocessing(write_model_at(tmp_path / place, [1, 1, 1]))
    assert predict(cascade, save_nifti(tmp_path / "a.nii", scan, (1, 1, 1)), tmp_path / "out") == 0
    expected = by_the_book(scan, coarse=by_the_book(scan))
    assert (voxels(tmp_path / "out/a.nii") == expected).mean() > 0.998


def test_scans_in_mixed_orders_are_refused_unless_the_reader_reorients(tmp_path, capsys):
    model, scans = write_model(tmp_path / "model"), tmp_path / "in"
    first = nib.load(save_nifti(scans / "a.nii", noise(8, 9, 10)))
    (scans / "broken.nii").touch()
    assert predict(model, scans, tmp_path / "alone") == 1
    assert "depends on the order" in capsys.readouterr().out and (tmp_path / "alone/a.nii").exists()

    (scans / "broken.nii").unlink()
    nib.save(turned := first.as_reoriented([[1, -1], [2, 1], [0, -1]]), scans / "b.nii")
    assert predict(model, scans, tmp_path / "out") == 1
    assert f"{''.join(nib.aff2axcodes(turned.affine))}: b; RAS: a" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

    edit_json(model / "plans.json", "image_reader_writer", "NibabelIOWithReorient")
    assert predict(model, scans, tmp_path / "out") == 0
    assert "depends on the order" not in capsys.readouterr().out


def test_a_folder_of_links_from_a_labs_own_trainer_predicts(tmp_path, capsys):
    trainer, scan = "nnUNetTrainer_MOSAIC_1k_QuarterLR_NoMirroring", noise(12, 16, 16)
    model = write_model_at(tmp_path / "snapshot", [1, 1, 1], trainer_name=trainer)
    for number, file in enumerate(sorted(model.rglob("*.*"))):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    path = save_nifti(tmp_path / "a.nii", scan, (1, 1, 1))
    assert predict(model, path, tmp_path / "out") == 0 and trainer in capsys.readouterr().out
    assert (voxels(tmp_path / "out/a.nii") == by_the_book(scan)).mean() > 0.998

    (model / "fold_1").mkdir()
    (model / "fold_1/checkpoint_final.pth").symlink_to("not_fetched")
    assert predict(model, path, tmp_path / "out") == 1
    assert "fold_1/checkpoint_final.pth is a link to not_fetched" in capsys.readouterr().err
