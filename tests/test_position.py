"""The channel that says how far to the right a voxel lies."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from autoseg.experiment_planning.cache import cache_cases
from autoseg.experiment_planning.planned import load_planned
from autoseg.inference.model import Model
from autoseg.inference.predictor import Predictor
from autoseg.inference.scale_figures import draw_scales
from autoseg.networks.base import NetworkSpec
from autoseg.trainers.data.batches import Batches
from autoseg.trainers.data.sampling import Sampler
from autoseg.trainers.data.store import Store
from autoseg.volumes.io import read_channels
from tests.toy_models import CPU, Function, toy_model
from tests.training import edit_json, train, workspace

PATCH = (4, 8, 6)


@pytest.mark.parametrize("axis", range(3))
def test_training_and_prediction_give_a_voxel_the_same_value(tmp_path, axis):
    planned = load_planned(1, workspace(tmp_path, channels=["MR"]))
    preprocessing = planned.plan.preprocessing(planned.plan.configurations["3d"])
    case = planned.dataset.train["case_00"]
    card = replace(
        toy_model(patch=(32, 32, 32)).card,
        preprocessing=preprocessing,
        position_axis=axis,
        network=NetworkSpec("Toy", {"in_channels": 2, "out_channels": 3}),
    )
    model = Model(card, [Function(lambda x: x[:, [0, 1, 1]])])
    padded = []
    model.networks[0].register_forward_pre_hook(lambda _, inputs: padded.append(inputs[0][0]))
    Predictor(model, CPU, mirror=False).raw_mask(read_channels(case.images, 1))
    cached = cache_cases(planned, preprocessing, [case])
    shape = cached[0].open().label.shape
    whole = padded[0][:, *(slice((32 - n) // 2, (32 + n) // 2) for n in shape)]
    by_hand = 4 * (np.arange(shape[axis]) + 0.5) / shape[axis] - 2
    np.testing.assert_allclose(whole[1].movedim(axis, 0)[:, 0, 0], by_hand, atol=1e-6)

    sampler = Sampler(Store(cached), PATCH, preprocessing.spacing_mm, position_axis=axis)
    places = (
        whole.unfold(1, PATCH[0], 1).unfold(2, PATCH[1], 1).unfold(3, PATCH[2], 1).flatten(1, 3)
    )
    for patch in next(Batches((sampler,), 5, seed=0).stream(0, CPU.device, 0)).image:
        place = (places[0] - patch[0]).abs().sum((1, 2, 3)).argmin()  # found by the noise
        torch.testing.assert_close(patch, places[:, place], atol=1e-2, rtol=0)


def test_teacher_and_student_are_drawn_with_it(tmp_path):
    root = workspace(tmp_path)
    planned = load_planned(1, root)
    edit_json(planned.folder / "plans.json", lambda plan: plan.update(mirror_axes=[]))
    trained = train(root, steps=1, settings={"teacher": True})
    assert trained.cards["0"].position_axis is not None
    assert draw_scales(trained.folder, planned.dataset.train["case_00"], 0).startswith(b"\x89PNG")
