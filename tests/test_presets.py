"""Under a paper's preset a method follows the paper, and elsewhere autoseg's own habits."""

import copy

import pytest
import torch

import autoseg
from autoseg import InputError
from autoseg.device import Hardware
from autoseg.experiment_planning.planned import load_planned
from autoseg.networks.registry import build_network
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.engine.learner import Learner
from tests.synthetic import make_dataset
from tests.training import edit_json, make_trainer, same_weights, train

PLANS = "preprocessed/Dataset001_Blobs/plans.json"
TINY = {"width": 2, "patch": (16, 32, 32)}
EVERY_PLAN = pytest.mark.parametrize("preset", ["p20", "vestibule", None])


def planned(root, preset, **options):
    make_dataset(root, **{"cases": 5, "shape": (8, 16, 16), "classes": 1, **options})
    autoseg.plan_and_preprocess(1, root=root, preset=preset)
    return root


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {p: planned(tmp_path_factory.mktemp("presets"), p) for p in ("p20", "vestibule", None)}


@pytest.mark.parametrize(
    ("preset", "given", "share"), [("p20", None, 0), ("p20", 0.5, 0.5), (None, None, 0.5)]
)
def test_dm2t_samples_its_blocks_at_random(roots, preset, given, share):
    settings = {} if given is None else {"foreground": given}
    assert make_trainer(roots[preset], "DM2T", **settings).foreground_share() == share


def even_odds(side, batch=1):
    return torch.zeros(batch, 2, side, side, side)


def test_dm2t_takes_dice_image_by_image_unless_the_plan_is_edited(roots, tmp_path):
    label = torch.zeros(2, 2, 2, 2, dtype=torch.int16)
    label[0], label[1, 0, 0, 0] = 1, 1
    each, joint = 1 - (8 / 12 + 1 / 5) / 2, 1 - 9 / 17
    edited = planned(tmp_path, "p20")
    edit_json(edited / PLANS, lambda plan: plan["configurations"]["3d"].update(batch_dice=True))
    for root, expected in ((roots["p20"], each), (roots[None], joint), (edited, joint)):
        loss = make_trainer(root, "DM2T").supervised_loss([even_odds(2, batch=2)], label)
        assert loss.item() == pytest.approx(expected, abs=1e-4)


@EVERY_PLAN
def test_a_lesion_of_one_voxel_fills_its_cell_of_a_coarse_mask(roots, preset):
    label = torch.zeros(1, 4, 4, 4, dtype=torch.int16)
    label[0, 0, 0, 0] = 1  # not the voxel nearest to its cell's centre
    loss = make_trainer(roots[preset], "DM2T").supervised_loss([even_odds(2)], label)
    assert loss.item() == pytest.approx(1 - 1 / 5 if preset == "p20" else 1, abs=1e-4)


@EVERY_PLAN
def test_the_teacher_runs_on_batch_statistics_and_keeps_its_averaged_ones(roots, preset):
    trainer = make_trainer(roots[preset], "DM2T", decay=0.5, rate=0.1, **TINY)
    torch.manual_seed(0)
    learner = Learner(trainer, build_network(trainer.network()), seed=0)
    before = copy.deepcopy(learner.network.state_dict())
    image = torch.randn(2, 1, *TINY["patch"])
    learner.step(Batch(image, (image[:, 0] > 1).short(), 3 * image + 5), 0, 0.5)

    taught = learner.teacher(image)[0]
    for key, student in learner.network.state_dict().items():
        if student.is_floating_point():
            kept = learner.teacher.network.state_dict()[key]
            torch.testing.assert_close(kept, (before[key] + student) / 2)
    oracle = copy.deepcopy(learner.teacher.network).train(preset == "p20")
    torch.testing.assert_close(taught, oracle.forward_scales(image)[0])


def test_the_papers_step_needs_no_value_on_the_host(roots):
    """A meta tensor has none, so a step that runs there can be recorded on a GPU."""
    trainer = make_trainer(roots["p20"], "DM2T", Hardware(torch.device("meta"), torch.float32))
    learner = Learner(trainer, build_network(trainer.network()), seed=0)
    image = torch.empty(2, 1, *trainer.configuration.patch, device="meta")
    batch, done = Batch(image, image[:, 0].short(), image), image.new_empty(())
    assert trainer.step(learner.student, learner.teacher, batch, done)["loss"].is_meta


@pytest.mark.parametrize(("trainer", "fold"), [("DM2T", 0), ("UNet", "all")])
@pytest.mark.parametrize("preset", ["p20", None])
def test_the_dm2t_protocol_only_stitches(roots, preset, trainer, fold):
    card = train(roots[preset], trainer, fold, settings=TINY, steps=1).cards[str(fold)]
    assert card.choices.mirror == bool(card.choices.remove_below_ml) == (preset is None)
    assert card.mirror_axes == (0, 1, 2)  # for training, and for --tta


@pytest.mark.parametrize(("preset", "seen_by"), [("vestibule", [2, 3]), (None, [2, 3, 4])])
def test_the_hybrids_2d_half_sees_two_adjacent_slices(roots, preset, seen_by):
    trainer = make_trainer(roots[preset], "HybridVestibule", parts="A", width=4, patch=(8, 32, 32))
    torch.manual_seed(0)
    network, image = build_network(trainer.network()).eval(), torch.randn(1, 1, 8, 32, 32)
    changed = image.clone()
    changed[:, :, 3] += 1
    moved = (network(changed) - network(image)).abs().amax((0, 1, 3, 4))
    assert (moved > 1e-6).nonzero().flatten().tolist() == seen_by


def test_mosmed_is_resampled_as_its_authors_did(tmp_path):
    plan = load_planned(1, planned(tmp_path, "mosmed", spacing=(4, 0.81, 0.81))).plan
    spacings = [plan.configurations[name].spacing_mm for name in ("3d", "2d")]
    assert spacings == [(8, 1.62, 1.62), (None, 1.62, 1.62)]
    assert load_planned(1, tmp_path).median_shape(spacings[0]) == (4, 8, 8)
    edit_json(tmp_path / PLANS, lambda p: p["configurations"]["3d"].update(spacing_mm=[4, 1, 1]))
    autoseg.plan_and_preprocess(1, root=tmp_path)
    assert make_trainer(tmp_path, "DM2T").configuration.spacing_mm == (4, 1, 1)


def plan_as_version_0_1(root):
    def median_spacing(plan):
        for entries in (plan["configurations"], plan["as_planned"]["configurations"]):
            entries["3d"]["spacing_mm"], entries["2d"]["spacing_mm"] = [2, 1, 1], [None, 1, 1]

    edit_json(planned(root, "mosmed") / PLANS, median_spacing)


def test_planning_again_brings_the_presets_spacing_if_nothing_has_trained(tmp_path):
    plan_as_version_0_1(tmp_path)
    plan = autoseg.plan_and_preprocess(1, root=tmp_path)
    assert plan.configurations["3d"].spacing_mm == (8, 1.62, 1.62)


def test_a_stopped_run_of_version_0_1_goes_on_as_it_began(tmp_path, monkeypatch):
    def as_version_0_1(record):
        del record["configuration"]
        record["identity"]["setting"]["foreground"] = 0.5

    plan_as_version_0_1(tmp_path)
    real = Learner.step
    with monkeypatch.context() as old:
        old.setattr("autoseg.trainers.base.Task.follows", lambda *_: False)
        whole = train(tmp_path, "DM2T", settings=TINY, steps=3, name="whole")
        old.setattr(Learner, "step", lambda *a: real(*a) if a[2] < 1 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, "DM2T", settings=TINY, steps=3)
    edit_json(next(tmp_path.glob("results/*/DM2T_3d/fold_0/run.json")), as_version_0_1)
    autoseg.plan_and_preprocess(1, root=tmp_path)
    with pytest.raises(InputError, match=r"foreground was 0\.5, now 0"):
        train(tmp_path, "DM2T", settings=TINY | {"foreground": 0}, steps=3)
    resumed = train(tmp_path, "DM2T", settings=TINY, steps=3)
    assert same_weights(resumed.folder, whole.folder)
    assert resumed.cards["0"].choices == whole.cards["0"].choices
