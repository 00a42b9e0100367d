"""Networks from other packages run as they are written."""

import copy

import pytest
import torch
from torch import nn

import autoseg
from autoseg.cli import predict as predict_command
from autoseg.cli import train as train_command
from autoseg.device import choose_hardware
from autoseg.inference.runner import Runner
from autoseg.networks.base import Network
from autoseg.trainers.base import Trainer
from autoseg.trainers.engine.joint import share_batch_norms
from tests.toy_models import CPU, Function, toy_model
from tests.training import workspace


class NormAndActivation(nn.BatchNorm3d):
    def forward(self, x):
        return super().forward(x).relu()


class StandardisedConv(nn.Conv3d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


class SliceBySlice(nn.Conv2d):
    def forward(self, x):
        slices = super().forward(x.transpose(1, 2).flatten(0, 1))
        return slices.unflatten(0, (len(x), -1)).transpose(1, 2)


class Viewing(nn.Module):
    def forward(self, x):
        return x - x.view(len(x), -1).mean(1).view(-1, 1, 1, 1, 1)


class InFullPrecision(nn.Conv3d):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float())


class FixedFeatures(nn.Module):
    """Drawn anew from a seed, with a scale that is read from a tensor."""

    def __init__(self):
        super().__init__()
        drawn = torch.zeros(4, 1, 1, 1).normal_(generator=torch.Generator().manual_seed(0))
        self.register_buffer("shift", drawn * torch.linspace(0, 1, 3)[1].item(), persistent=False)

    def forward(self, x):
        return x + self.shift


def used_twice():
    conv = nn.Conv3d(4, 4, 1)
    return [conv, nn.BatchNorm3d(4), conv]


LAYERS = {
    "conv2d": lambda: [SliceBySlice(4, 4, 3, padding=1)],
    "norm with activation": lambda: [NormAndActivation(4)],
    "standardised kernel": lambda: [StandardisedConv(4, 4, 1), nn.BatchNorm3d(4)],
    "shared convolution": used_twice,
    "lazy": lambda: [nn.LazyConv3d(4, 1), nn.LazyBatchNorm3d()],
    "view": lambda: [Viewing()],
    "full precision": lambda: [InFullPrecision(4, 4, 1)],
    "fixed features": lambda: [FixedFeatures()],
    "weight norm": lambda: [nn.utils.weight_norm(nn.Conv3d(4, 4, 1))],
}


class PlainModule(nn.Sequential):
    def __init__(self, in_channels, out_channels, kind):
        first, last = nn.Conv3d(in_channels, 4, 3, padding=1), nn.Conv3d(4, out_channels, 1)
        super().__init__(first, *LAYERS[kind](), last)


class Plugged(PlainModule, Network):
    pass


class PluggedTrainer(Trainer):
    wanted = None

    def network(self):
        return self.spec(self.wanted[0], kind=self.wanted[1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = workspace(tmp_path_factory.mktemp("plugins"), cases=3)
    info = root / "site/plugged-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugged\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[autoseg.trainers]\nPlugged = {__name__}:PluggedTrainer\n[autoseg.networks]\n"
        f"Plugged = {__name__}:Plugged\nPlainModule = {__name__}:PlainModule\n"
    )
    return root


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wanted", [*(("Plugged", kind) for kind in LAYERS), ("PlainModule", "view")], ids=" ".join
)
def test_a_plug_in_trains_and_predicts_as_it_is(root, tmp_path, monkeypatch, wanted):
    monkeypatch.syspath_prepend(root / "site")
    monkeypatch.setenv("AUTOSEG_ROOT", str(root))
    monkeypatch.setattr(PluggedTrainer, "wanted", wanted)
    words = "1 3d Plugged 0 --steps 2 --overwrite --device cpu --set patch=8,16,16 workers=0"
    assert train_command.main(words.split()) == 0
    scan = next(root.glob("raw/*/imagesTr/*"))
    assert predict_command.main(["-i", str(scan), "-o", str(tmp_path)]) == 0

    model = autoseg.load_model(next(root.glob("results/*/Plugged_3d")))
    written = PlainModule(1, 3, wanted[1]).eval()
    written.load_state_dict(model.networks[0].state_dict())
    tiles = torch.randn(2, 1, 8, 16, 16, generator=torch.Generator().manual_seed(0))
    for hardware in (CPU, choose_hardware("cpu", "bfloat16")):
        with torch.no_grad(), hardware.autocast():
            torch.testing.assert_close(Runner(model, hardware)(tiles, mirror=False), written(tiles))


def test_a_network_that_writes_to_its_input_spoils_no_mirrored_pass():
    model = toy_model(lambda x: x.add_(1).repeat(1, 3, 1, 1, 1))
    assert (Runner(model, CPU)(torch.zeros(1, 1, 8, 8, 8), mirror=True) == 1).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sharing_norms_between_ranks_keeps_what_a_subclass_adds(device):
    network = Function(nn.Sequential(nn.BatchNorm3d(2), NormAndActivation(2))).eval()
    shared, x = copy.deepcopy(network), torch.linspace(-1, 1, 16).view(1, 2, 2, 2, 2)
    share_batch_norms(shared, torch.device(device))
    assert type(shared.function[0]) is not nn.BatchNorm3d
    torch.testing.assert_close(shared(x), network(x))
