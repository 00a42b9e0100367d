"""A limit on the size of files stands for a full disk: writes fail in the same places."""

import errno
from contextlib import contextmanager

import numpy as np
import pytest
import SimpleITK as sitk

from autoseg.cli import predict
from autoseg.files import locked
from autoseg.inference.receipts import Receipts
from autoseg.volumes.io import write_like
from tests.toy_models import STORED, volume

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("ending", [".nrrd", ".MHA", ".nii", ".nii.gz", ".png", ".bmp", ".tif"])
def test_a_mask_that_does_not_fit_leaves_the_old_one(tmp_path, ending):
    mask, path = np.random.default_rng(0).integers(0, 3, (1, 40, 50)), tmp_path / f"a{ending}"
    write_like(mask, volume(mask), path)
    old = path.read_bytes()
    for size in (0, 100, len(old) // 2, len(old) - 1):
        with pytest.raises(OSError) as caught, room_for(size):
            write_like(mask, volume(mask), path)
        assert caught.value.filename == str(path)
        assert path.read_bytes() == old
        assert list(tmp_path.iterdir()) == [path]


def test_prediction_names_the_mask_that_it_could_not_write(tmp_path, capsys):
    scan, mask = tmp_path / "a.nrrd", tmp_path / "out/a.nrrd"
    sitk.WriteImage(sitk.ReadImage(STORED / "model_scan.nii.gz"), scan)
    command = ["-m", STORED / "model", "-i", scan, "-o", mask.parent, "--device", "cpu"]
    assert predict.main(list(map(str, command))) == 0
    old = mask.read_bytes()
    with room_for(len(old) - 1):
        code = predict.main([*map(str, command), "--overwrite"])
    assert code == 1 and f"error: {mask}: " in capsys.readouterr().err
    assert mask.read_bytes() == old


def test_a_receipt_that_does_not_fit_leaves_the_old_file(tmp_path):
    receipts, path = Receipts(tmp_path, tmp_path), tmp_path / "a.txt"
    with locked(tmp_path):
        receipts.write(path, "", lambda staged: staged.write_text("old"))
        with pytest.raises(OSError) as caught, room_for(10):
            receipts.write(path, "", lambda staged: staged.write_text("new"))
    assert caught.value.errno == errno.EFBIG and ".partial" not in caught.value.filename
    assert path.read_text() == "old" and receipts.of(path)
