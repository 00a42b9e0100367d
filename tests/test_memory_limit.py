"""autoseg_predict under `ulimit -v`, with probabilities that are larger than the limit."""

import subprocess
import sys

import numpy as np
import pytest

from autoseg.cli.predict import main
from tests.toy_models import voxels, write_unlike_models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limit needs Linux")

OUTPUTS, SHAPE = 100, (80, 96, 96)  # 281 MB of probabilities
PREDICT = "-i scan.nii --device cpu --no-tta --probabilities -m first -m second -o"
LIMITED = """
import resource, sys, psutil, torch, nibabel, autoseg.inference.predict
from autoseg.cli.predict import main
torch.set_num_threads(1)
limit = psutil.Process().memory_info().vms + int(sys.argv[1]) * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_unlike_models(tmp_path, OUTPUTS, SHAPE)


def predict_within(megabytes):
    command = [sys.executable, "-c", LIMITED, str(megabytes), *PREDICT.split(), "limited"]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_ensemble_and_its_probabilities_are_those_of_ample_memory():
    done = predict_within(256)
    assert done.returncode == 0, done.stderr
    assert main([*PREDICT.split(), "ample"]) == 0
    ours, ample = (np.load(f"{name}/scan.npz")["probabilities"] for name in ("limited", "ample"))
    assert ours.shape == (OUTPUTS, *SHAPE) and np.allclose(ours[:, ::9], ample[:, ::9], atol=1e-6)
    np.testing.assert_array_equal(voxels("limited/scan.nii"), ours.argmax(0))


def test_a_limit_that_leaves_no_room_for_a_thread_is_a_clear_error():
    done = predict_within(6)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "memory" in done.stderr.partition("error: ")[2]
