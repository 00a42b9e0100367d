import math

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss
from torch import nn

from autoseg.datasets.labels import Labels, Structure
from autoseg.networks.base import Network
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.data.mixing import paste, sure_labels
from autoseg.trainers.losses import Loss, Target, shrink
from autoseg.trainers.optimisers import Muon, orthogonalise
from autoseg.trainers.teacher import Teacher, consistency_ramp
from tests.training import make_trainer, workspace

CPU = torch.device("cpu")
CLASSES = (Structure("a", (1,)), Structure("b", (4,)))


def draw(seed, outputs=3, indices=3):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2, outputs, 4, 5, 6, generator=generator)
    return logits, torch.randint(indices, (2, 4, 5, 6), generator=generator)


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_dice_and_cross_entropy_match_monai(seed, batch_dice):
    logits, indices = draw(seed)
    oracle = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=batch_dice)
    ours = Loss.of(Labels(CLASSES), CPU, batch_dice=batch_dice)(logits, indices)
    assert ours == pytest.approx(float(oracle(logits, indices[:, None])), abs=1e-5)


def test_loss_by_hand():
    """Two voxels, foreground and background, given foreground probabilities 3/4 and 1/2."""
    logits = torch.tensor([[0, 0], [math.log(3), 0]]).view(1, 2, 1, 1, 2)
    loss = Loss.of(Labels(CLASSES[:1]), CPU)(logits, torch.tensor([[[[1, 0]]]]))
    expected = -(math.log(0.75) + math.log(0.5)) / 2 + 1 - 2 * 0.75 / (1.25 + 1)
    assert loss == pytest.approx(expected, abs=1e-4)


def test_weighted_cross_entropy_with_ignored_voxels_matches_torch():
    logits, indices = draw(0, indices=4)
    weights = [0.2, 1.0, 3.0]
    ours = Loss.of(Labels(CLASSES, ignore=5), CPU, dice=0, class_weights=weights)(logits, indices)
    oracle = nn.CrossEntropyLoss(torch.tensor(weights), ignore_index=3)(logits, indices)
    assert ours == pytest.approx(float(oracle), abs=1e-5)


def test_regions_are_overlapping_sigmoids():
    labels = Labels((Structure("whole", (1, 2)), Structure("core", (2,))), region_order=(1, 2))
    logits, indices = draw(1, outputs=2)
    target = torch.stack([indices > 0, indices == 2], 1).float()
    oracle = DiceLoss(sigmoid=True)(logits, target) + nn.BCEWithLogitsLoss()(logits, target)
    assert Loss.of(labels, CPU)(logits, indices) == pytest.approx(float(oracle), abs=1e-5)


@pytest.mark.parametrize("regions", [None, (1, 4)])
def test_ignored_voxels_get_no_gradient(regions):
    labels = Labels(CLASSES, regions, ignore=5)
    logits, indices = draw(2, labels.outputs, indices=4)
    Loss.of(labels, CPU)(logits.requires_grad_(), indices).backward()
    assert torch.equal(logits.grad.abs().sum(1) == 0, indices == 3)


@pytest.mark.parametrize("regions", [None, (1, 4)])
def test_a_loss_in_slabs_is_the_same_loss(regions, monkeypatch):
    labels = Labels(CLASSES, regions, ignore=5)
    loss, (logits, indices) = Loss.of(labels, CPU), draw(2, labels.outputs, indices=4)

    def with_gradients():
        values = loss(logits.requires_grad_(), indices), loss.against(logits, loss.target(indices))
        return [(value, *torch.autograd.grad(value, logits)) for value in values]

    whole = with_gradients()
    monkeypatch.setattr("autoseg.trainers.losses.SLABS_FROM_LOGITS", 0)
    torch.testing.assert_close(with_gradients(), whole)


def test_coarse_targets_take_the_voxel_nearest_each_centre():
    indices = torch.arange(2 * 4 * 8).view(1, 2, 4, 8)
    assert torch.equal(shrink(indices, (2, 2, 2)), indices[:, :, 1::2, 2::4])


def test_consistency_weight_follows_the_paper():
    assert [5 * consistency_ramp(t) for t in (0, 0.5, 1)] == pytest.approx(
        [0.0336897, 1.4325240, 5], rel=1e-5
    )


def test_teacher_is_the_running_average_and_gets_no_gradient():
    class Tiny(Network):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm3d(1)

        def forward(self, x):
            return self.norm(x)

    student = Tiny()
    teacher = Teacher(student, 0.99)
    student.norm.weight.data.fill_(3)
    student.norm.running_mean.fill_(10)
    teacher.update()
    teacher.update()
    assert float(teacher.network.norm.weight) == pytest.approx(0.99 * (0.99 + 0.03) + 0.03)
    assert float(teacher.network.norm.running_mean) == pytest.approx(0.99 * 0.1 + 0.1)
    assert not teacher(torch.ones(1, 1, 2, 2, 2, requires_grad=True))[0].requires_grad


def test_dm2t_sums_dice_and_squared_errors_over_the_scales(tmp_path):
    trainer = make_trainer(workspace(tmp_path, classes=1), "DM2T")

    def heads(batch, odds):
        logits = torch.tensor([0, math.log(odds)]).view(1, 2, 1, 1, 1)
        return [logits.expand(batch, 2, n, n, n) for n in (4, 2)]

    image = torch.zeros(1, 1, 4, 4, 4)
    batch = Batch(image, torch.ones(1, 4, 4, 4, dtype=torch.int16), image)
    losses = trainer.step(lambda x: heads(2, 3), lambda x: heads(1, 1), batch, 0.5)
    supervised, consistency = 2 * (1 - 1.5 / 1.75), 2 * (0.75 - 0.5) ** 2
    assert losses["supervised"] == pytest.approx(supervised, abs=1e-4)
    assert losses["consistency"] == pytest.approx(consistency)
    assert losses["loss"] == pytest.approx(supervised + 1.432524 * consistency, abs=1e-4)
    channel = trainer.plan.channels[0]
    noise_hu = float(trainer.noisy(torch.zeros(2, 1, 32, 32, 32)).std()) * channel.std
    assert noise_hu == pytest.approx((channel.high - channel.low) * 10 / 1400, rel=0.02)


@pytest.mark.parametrize(("flat", "box"), [(False, 4**3), (True, 6 * 4**2)])
def test_pasting_keeps_each_voxel_with_its_own_target(flat, box):
    image, unlabelled = torch.ones(2, 1, 6, 6, 6), torch.zeros(2, 1, 6, 6, 6)
    guessed = Target(unlabelled + 2, None)
    mixed, target = paste(image, Target(7 * image, 0 * image), unlabelled, guessed, flat)
    assert torch.equal(target.shares, 2 + 5 * mixed)
    assert torch.equal(target.known, 1 - mixed)
    assert set(mixed.sum((1, 2, 3, 4)).tolist()) == {box, 6**3 - box}


@pytest.mark.parametrize(
    ("regions", "last"), [(False, [0.95, 0.02, 0.03]), (True, [0.95, 0.99, 0.01])]
)
def test_sure_labels_by_hand(regions, last):
    voxels = torch.tensor([[0.02, 0.95, 0.03], [0.06, 0.88, 0.06], last])
    shares, known = sure_labels(voxels.T.reshape(1, 3, 1, 1, 3), regions)
    assert known.flatten().tolist() == [1, 0, 1]
    assert shares.flatten(2)[0].T.tolist() == [[0, 1, 0], [0, 0, 0], [1, regions, 0]]


@pytest.mark.parametrize("shape", [(16, 200), (64, 64), (90, 12)])
def test_orthogonalising_applies_the_polynomial_to_the_singular_values(shape):
    matrix = np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 1e-3, shape[1])
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    tensor = torch.tensor(matrix, dtype=torch.float32)
    ours, _, turned = orthogonalise([tensor, torch.ones(9, 9), 50 * tensor.T])
    np.testing.assert_allclose([ours, turned.T], [left * values @ right] * 2, atol=2e-3)


def test_muon_moves_as_torchs_muon_and_adam_do():
    torch.manual_seed(0)
    weight, bias = torch.randn(16, 8, 3, 3, 3), torch.randn(16)
    flat, twin, start = weight.flatten(1).clone(), bias.clone(), weight.flatten(1).clone()
    optimisers = [
        Muon([weight, bias], 0.01, 0.1),
        torch.optim.Muon([flat], 0.01, 0.1, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([twin], 0.01, (0.9, 0.99)),
    ]
    for _ in range(3):
        weight.grad, bias.grad = torch.randn_like(weight), torch.randn_like(bias)
        flat.grad, twin.grad = weight.grad.flatten(1).clone(), bias.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (weight.flatten(1) - flat).norm() < 0.05 * (flat - start).norm()  # torch's is bfloat16
    torch.testing.assert_close(bias, twin)


def test_muon_skips_a_step_whose_gradients_overflow():
    weight, bias = (torch.nn.Parameter(torch.randn(shape)) for shape in ((16, 8, 3, 3, 3), 16))
    optimiser, scaler = Muon([weight, bias], 0.01, 0.1), torch.amp.GradScaler("cpu")
    for factor, moves in ((torch.inf, False), (1, True), (torch.inf, False)):
        before = [weight.clone(), bias.clone()]
        optimiser.zero_grad()
        scaler.scale(factor * (weight.square().sum() + bias.sum())).backward()
        scaler.unscale_(optimiser)
        scaler.step(optimiser)
        scaler.update()
        assert [not weight.equal(before[0]), not bias.equal(before[1])] == [moves] * 2
    assert weight.isfinite().all() and optimiser.state[weight]["velocity"].isfinite().all()


def test_a_coarse_target_keeps_a_single_voxel_and_what_is_known_of_a_cell():
    indices = torch.zeros(1, 1, 2, 4, dtype=torch.long)
    indices[0, 0, 1, 1], indices[0, 0, 0, 2] = 2, 3
    shares, known = Loss.of(Labels(CLASSES, ignore=5), CPU).target(indices).pooled((1, 1, 2))
    assert shares.flatten(2).tolist() == [[[0.75, 0.75], [0, 0], [0.25, 0]]]
    assert known.flatten().tolist() == [1, 0.75]
