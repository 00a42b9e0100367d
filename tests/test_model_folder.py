import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from autoseg.cli import export as export_command
from autoseg.errors import InputError
from autoseg.inference.folder import load_model, load_models, save_model
from autoseg.inference.predictor import Predictor
from autoseg.networks.base import NetworkSpec
from autoseg.networks.registry import build_network
from autoseg.volumes.io import read_volume
from tests.toy_models import CPU, STORED, Trap, copy_stored_model, edit_json, voxels


@pytest.fixture
def folder(tmp_path):
    return copy_stored_model(tmp_path / "run/fold_0")


def segment(models):
    return Predictor(models, CPU).segment(read_volume(STORED / "model_scan.nii.gz"))


def test_a_saved_network_with_batch_norm_gives_the_same_probabilities(tmp_path):
    card = load_model(STORED / "model").card
    keys = ("in_channels", "out_channels", "kernels", "strides")
    spec = NetworkSpec("UNet", {key: card.network.arguments[key] for key in keys})
    network = build_network(spec).to(memory_format=torch.channels_last_3d)
    x = torch.randn(1, 1, 16, 32, 32, generator=torch.Generator().manual_seed(0)) + 1
    network(x)  # moves the running statistics
    save_model(tmp_path, replace(card, network=spec), network)
    torch.testing.assert_close(load_model(tmp_path).networks[0](x), network.eval()(x))


def test_numbered_folds_go_before_fold_all_and_unfinished_ones_are_left_out(folder):
    run = folder.parent
    for name in ("fold_1", "fold_2", "fold_all"):
        shutil.copytree(folder, run / name)
    (run / "fold_2/model.json").unlink()
    assert len(load_model(run).networks) == 2
    assert len(load_model(run, ["all"]).networks) == 1
    with pytest.raises(InputError, match=r"fold_2 holds no finished model.*fold_0, fold_1"):
        load_model(run, [0, 2])


def test_folds_with_different_patches_still_predict_together(folder):
    copy_stored_model(folder.with_name("fold_1"), patch=(16, 32, 24))
    models = load_models(folder.parent)
    assert len(models) == 2
    assert (segment(models) == voxels(STORED / "model_mask.nii.gz")).mean() > 0.995


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", 2, "Upgrade autoseg"),
        ("patch", [4096, 4096, 4096], "limit"),
        ("patch", [15, 31, 31], "failed on a tile"),
        ("tile", [8, 8, 8], "smaller than the patch"),
        ("overlap", 1, "overlap"),
        ("mirror_axes", [0] * 50, "repeat"),
        ("cascade", True, "in_channels"),
        ("network.arguments.strides", [[1, 1, "3d"], [2, 2, 2]], "not triples"),
        ("network.arguments.strides", [[1, 1, 2**70], [2, 2, 2]], "not triples"),
        ("network.name", "os.system", "Unknown network"),
        ("network.arguments.out_channels", 7, "out_channels"),
        ("network.arguments.widths", [10**6, 10**6], "does not fit"),
        ("network.arguments.encoder_blocks", [10**12, 1], "cannot be built"),
        ("network.arguments.kernels", "/etc/passwd", "cannot be built"),
    ],
)
def test_a_card_that_makes_no_sense_is_refused(folder, key, value, message):
    edit_json(folder / "model.json", key, value)
    with pytest.raises(InputError, match=message):
        segment(load_model(folder))
    assert torch.is_grad_enabled()


def test_broken_or_pickled_weights_are_refused_unrun(folder, tmp_path):
    weights = folder / "weights.safetensors"
    for content in (weights.read_bytes()[:-50], b"", pickle.dumps(Trap(tmp_path / "ran"))):
        weights.write_bytes(content)
        with pytest.raises(InputError, match=r"weights\.safetensors is cut short"):
            load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("part", ["fold_0/weights.safetensors", "fold_0/model.json", "fold_0"])
def test_a_link_out_of_a_model_folder_is_followed(folder, tmp_path, part):
    link = folder.parent / part
    link.symlink_to(link.rename(tmp_path / "elsewhere"))
    for models in (load_model(folder.parent), load_model(folder, [0])):
        assert (segment(models) == voxels(STORED / "model_mask.nii.gz")).all()


def test_an_export_does_not_replace_a_linked_card(folder, tmp_path, capsys):
    (folder / "model.json").symlink_to((folder / "model.json").rename(tmp_path / "blob"))
    assert export_command.main(["-m", str(folder), "-o", f"{folder}/model.onnx", "--overwrite"])
    assert "a part of the model" in capsys.readouterr().err


def test_a_link_to_the_whole_model_is_followed(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder.parent)
    assert load_model(tmp_path / "link").card == load_model(folder).card


def test_a_pipe_is_not_waited_for(folder):
    (folder / "weights.safetensors").unlink()
    os.mkfifo(folder / "weights.safetensors")
    with pytest.raises(InputError, match="not an ordinary file"):
        load_model(folder)


def test_a_cascade_needs_a_first_stage_that_fits(folder):
    card = load_model(folder).card
    spec = replace(card.network, arguments=card.network.arguments | {"in_channels": 3})
    save_model(folder, replace(card, network=spec, cascade=True), build_network(spec))
    with pytest.raises(InputError, match="Copy the folder of its first stage"):
        load_model(folder)
    (folder / "previous_stage").symlink_to(".")
    with pytest.raises(InputError, match="cascade within a cascade"):
        load_model(folder)
    (folder / "previous_stage").unlink()
    copy_stored_model(folder / "previous_stage")
    assert segment(load_model(folder)).shape == (20, 36, 34)
    edit_json(folder / "previous_stage/model.json", "labels.structures.1.values", [5])
    with pytest.raises(InputError, match="cannot predict together"):
        segment(load_model(folder))


def test_the_onnx_file_gives_the_mean_logits_of_the_folds(folder, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    card = load_model(folder).card
    save_model(folder.with_name("fold_1"), card, build_network(card.network))
    words = ["-m", str(folder.parent), "-o", str(tmp_path / "net.onnx")]
    assert export_command.main(words) == 0
    told = json.loads((tmp_path / "net.json").read_text())
    assert told["preprocessing"]["spacing_mm"] == [2, 1, 1]
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    for batch in (1, 3):
        x = np.random.default_rng(0).normal(size=(batch, *told["input"][1:])).astype(np.float32)
        each = [network(torch.from_numpy(x)) for network in load_model(folder.parent).networks]
        (logits,) = session.run(["logits"], {"image": x})
        np.testing.assert_allclose(logits, torch.stack(each).mean(0).detach(), atol=1e-3)
    assert export_command.main(words) == 1


def test_sketching_a_network_does_not_import_the_compiler():
    """That alone would take longer than predicting a hundred small scans."""
    program = """
import sys, torch
from autoseg.inference.weights import Sketching
from autoseg.networks.quick import QuickUNet
with torch.device("meta"), Sketching(99):
    sizes = [(1, 1, 1)] * 2
    QuickUNet(in_channels=1, out_channels=2, kernels=sizes, strides=sizes, widths=[4, 8])
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
