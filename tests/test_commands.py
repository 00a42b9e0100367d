"""The installed commands, the demo, the public names and a user's own package."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import autoseg
from autoseg.cli import demo
from tests.synthetic import make_dataset
from tests.training import command, train, workspace

EXAMPLE = Path(__file__).parents[1] / "examples" / "focal_trainer"
COMMANDS = [p for p in entry_points(group="console_scripts") if p.name.startswith("autoseg_")]


@pytest.mark.parametrize("point", COMMANDS, ids=lambda point: point.name)
def test_help_imports_nothing_heavy_and_each_command_is_a_function(point):
    script = Path(sys.executable).with_name(point.name)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", script, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith(f"usage: {point.name}")
    assert not [name for name in ("numpy", "torch", "pydantic") if name in done.stderr]
    assert callable(getattr(autoseg, point.name.removeprefix("autoseg_")))


@pytest.mark.parametrize(
    "line",
    ["train 1 3d Auto 0 -pre X", "train 1 3d Auto 0 --over", "predict -i a -o b -overwrite"],
)
def test_no_flag_matches_by_its_beginning(line, capsys):
    name, *words = line.split()
    with pytest.raises(SystemExit):
        import_module(f"autoseg.cli.{name}").main(words)
    assert "unrecognized arguments: -" in capsys.readouterr().err


def test_a_command_finishes_in_silence_when_its_reader_has_left(tmp_path):
    make_dataset(tmp_path, cases=2, shape=(8, 12, 10))
    reading, writing = os.pipe()
    os.close(reading)
    words = command("plan_and_preprocess", "-d1", "--root", tmp_path)
    done = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
    assert list(tmp_path.glob("preprocessed/*/cache_*/case_01.npz"))


def test_ctrl_c_within_an_import_shows_no_traceback(tmp_path):
    """Compiled libraries turn the interrupt into an ImportError, as this stand-in does."""
    (tmp_path / "numpy.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt: raise ImportError\n"
    )
    done = subprocess.run(
        command("evaluate", "-r", "a", "-p", "b", "-o", "c"),
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 130 and done.stderr.startswith("Stopped.")


def test_every_public_name_exists():
    assert all(getattr(autoseg, name).__name__ == name for name in autoseg.__all__)


def test_the_demo_prints_its_commands_and_ends_in_a_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "PHANTOM_SHAPE", (16, 24, 24))
    assert demo.main(["--folder", str(tmp_path / "demo"), "--time", "2s"]) == 0
    assert capsys.readouterr().out.count("\n$ autoseg_") == 4
    assert "phantom_035" in (tmp_path / "demo/evaluation/report.html").read_text()
    assert json.loads((tmp_path / "demo/evaluation/summary.json").read_text())
    assert demo.main(["--folder", str(tmp_path)]) == 1
    assert "holds other files" in capsys.readouterr().err


def test_a_trainer_and_network_from_another_package_learn(tmp_path, monkeypatch):
    """The example is laid out as pip would install it."""
    site = tmp_path / "site"
    info = site / "focal_trainer-1.0.dist-info"
    info.mkdir(parents=True)
    shutil.copy(EXAMPLE / "focal_trainer.py", site)
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    (info / "METADATA").write_text("Name: focal-trainer\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[{g}]\n{k} = {v}\n" for g, points in groups.items() for k, v in points.items())
    )
    monkeypatch.syspath_prepend(site)
    trained = train(workspace(tmp_path, channels=["MR"]), "focaltrainer", steps=120)
    assert trained.folder.parent.name == "Focal_3d" and trained.dice > 0.8
    assert type(autoseg.load_model(trained.folder).networks[0]).__name__ == "DilatedNet"
