import json

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from autoseg.cli import predict
from autoseg.experiment_planning.converters.run import convert
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.volumes.io import read_labels, read_volume, write_like
from tests.dicom_files import write_series
from tests.planning import Project
from tests.refusal import refused
from tests.toy_models import STORED, copy_stored_model, edit_json, voxels

Y, X = np.ogrid[:48, :64]
SPOTS = ((Y - 20) ** 2 + (X - 17) ** 2 < 120) + 2 * ((Y - 30) ** 2 + (X - 45) ** 2 < 80)
BLACK, RED, BLUE, WHITE = (0, 0, 0), (255, 0, 0), (0, 0, 255), (255, 255, 255)


def save(path, pixels, dtype=np.uint8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, dtype)).save(path, **options)
    return path


def painted(*colours):
    return np.array(colours)[SPOTS]


def picture_set(root, masks, labels=None, scans=".png", ending=".png", dtype=np.uint8):
    raw, rng = root / "raw/Dataset001_Spots", np.random.default_rng(0)
    for number, mask in enumerate(masks):
        save(raw / f"imagesTr/case{number}{scans}", 60 * SPOTS + rng.integers(1, 60, SPOTS.shape))
        save(raw / f"labelsTr/case{number}{ending}", mask, dtype)
    if labels:
        (raw / "dataset.json").write_text(json.dumps({"labels": labels}))
    return raw


def cached_labels(root):
    return [np.load(path)["label"] for path in sorted(root.glob("preprocessed/*/*/*.npz"))]


def run_predict(model, source, output):
    return predict.main(["-m", str(model), "-i", str(source), "-o", str(output), "--device", "cpu"])


def test_a_jpeg_is_read_as_viewers_show_it(tmp_path):
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    plain = save(tmp_path / "a.jpg", 100 * SPOTS)
    turned = save(tmp_path / "b.JPEG", 100 * SPOTS, exif=exif)
    oracle = sitk.GetArrayFromImage(sitk.ReadImage(plain))
    np.testing.assert_allclose(read_volume(plain).data[0, 0], oracle, atol=1)
    np.testing.assert_allclose(read_volume(turned).data[0, 0], np.rot90(oracle, -1), atol=1)


@pytest.mark.parametrize("quality", [60, 75, 95])
def test_a_jpeg_mask_is_read_if_it_is_black_and_white(tmp_path, quality):
    path = tmp_path / "a.jpg"
    for pixels in (painted(0, 255, 255), painted(BLACK, WHITE, WHITE), 0 * SPOTS):
        labels = read_labels(save(path, pixels, quality=quality))
        np.testing.assert_array_equal(labels.data[0, 0], np.atleast_3d(pixels)[..., 0])
    for pixels in (SPOTS * 4, painted(0, 60, 255), painted(BLACK, RED, WHITE)):
        with refused(path, "PNG"):
            read_labels(save(path, pixels, quality=quality))


def test_jpeg_scans_are_converted_without_loss(tmp_path):
    raw = picture_set(tmp_path / "mine", [SPOTS] * 2, scans=".jpg")
    folder = convert("folders", raw, 1, root=tmp_path)
    np.testing.assert_array_equal(
        Image.open(folder / "imagesTr/case0_0000.png"), Image.open(raw / "imagesTr/case0.jpg")
    )


def test_a_colour_is_the_same_class_in_every_mask(tmp_path):
    masks = [painted(BLACK, RED, BLUE), painted(BLACK, BLUE, WHITE), painted(BLACK, WHITE, BLACK)]
    picture_set(tmp_path, masks)
    plan = plan_and_preprocess(1, root=tmp_path)
    assert plan.labels.values == (0, 255, 1_000_000_255, 1_255_000_000)
    for cached, indices in zip(
        cached_labels(tmp_path), [(0, 3, 2), (0, 2, 1), (0, 1, 0)], strict=True
    ):
        np.testing.assert_array_equal(cached[0], painted(*indices))


def test_masks_of_one_colour_are_the_only_class(tmp_path):
    picture_set(tmp_path, [painted(BLACK, RED, RED)] * 2, {"background": 0, "spot": 1})
    plan_and_preprocess(1, root=tmp_path)
    np.testing.assert_array_equal(cached_labels(tmp_path)[0][0], SPOTS > 0)


@pytest.mark.parametrize("ending", [".png", ".bmp"])
def test_colours_are_written_as_colours(tmp_path, ending):
    labels = read_labels(save(tmp_path / "a.png", painted(BLACK, (7, 200, 31), WHITE)))
    write_like(labels.data[0], labels, tmp_path / f"b{ending}")
    np.testing.assert_array_equal(
        Image.open(tmp_path / f"b{ending}"), Image.open(tmp_path / "a.png")
    )


def test_what_was_erased_from_a_mask_is_background(tmp_path):
    path = save(tmp_path / "a.png", painted((*WHITE, 0), (*WHITE, 255), (*RED, 0)))
    np.testing.assert_array_equal(read_labels(path).data[0, 0], painted(0, 255, 0))


@pytest.mark.parametrize(("scans", "value"), [(".png", 70_000), (".bmp", 300)])
def test_a_label_that_no_mask_could_hold_is_refused_at_planning(tmp_path, scans, value):
    picture_set(tmp_path, [painted(0, 1, value)] * 2, scans=scans, ending=".tif", dtype=np.int32)
    with refused(scans, f"{value:,}", "TIFF"):
        plan_and_preprocess(1, root=tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_large_picture_is_read_in_silence(tmp_path, monkeypatch):
    path = save(tmp_path / "a.png", SPOTS)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", SPOTS.size - 1)
    np.testing.assert_array_equal(read_volume(path).data[0, 0], SPOTS)


@pytest.fixture
def any_units(tmp_path):
    model = copy_stored_model(tmp_path / "model")
    edit_json(model / "model.json", "preprocessing.channels.0.hounsfield", False)
    return model


def test_every_picture_is_predicted_or_named(tmp_path, any_units, capsys):
    for name in ("a.png", "b.jpg", "c.jpeg", "d.gif", "more/e.png"):
        save(tmp_path / "in" / name, 100 * SPOTS)
    assert run_predict(any_units, tmp_path / "in", tmp_path / "out") == 0
    assert sorted(p.name for p in tmp_path.glob("out/*.png")) == ["a.png", "b.png", "c.png"]
    assert "d.gif, more/" in capsys.readouterr().out


def test_a_series_is_predicted_whatever_lies_beside_its_slices(tmp_path, capsys):
    folder, scan = tmp_path / "ct", STORED / "model_scan.nii.gz"
    write_series(folder, voxels(scan))
    (folder / "other.nii.gz").write_bytes(scan.read_bytes())
    save(folder / "preview.png", SPOTS)
    assert run_predict(STORED / "model", folder, tmp_path / "out") == 0
    assert sorted(p.name for p in tmp_path.glob("out/*.gz")) == ["ct.nii.gz", "other.nii.gz"]
    assert ": preview.png." in capsys.readouterr().out


def test_a_snapshot_beside_volumes_is_no_case(tmp_path):
    project = Project(tmp_path, cases=2)
    for part in ("imagesTr", "labelsTr"):
        save(project.raw / part / "case_00.jpg", SPOTS)
    project.plan()
    assert list(project.load().dataset.train) == ["case_00", "case_01"]


def test_a_mask_that_a_picture_cannot_hold_is_refused_by_its_own_name(tmp_path, capsys):
    mask = tmp_path / "out/mask.png"
    assert run_predict(STORED / "model", STORED / "model_scan.nii.gz", mask) == 1
    message = capsys.readouterr().err
    assert str(mask) in message and ".partial" not in message
