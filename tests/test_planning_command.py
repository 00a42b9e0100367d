"""autoseg_plan_and_preprocess as a process, and its report."""

import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from autoseg.cli.plan_and_preprocess import main
from autoseg.files import locked
from tests.browser import open_page
from tests.planning import Project, assert_same_arrays
from tests.synthetic import make_dataset, save_nifti

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="workers are processes on Linux")
SCRIPT = """
import os, sys, time
from autoseg.cli.plan_and_preprocess import main
from autoseg.experiment_planning import cache
slabs = cache.preprocessed_slabs
def watched(volume, *arguments):
    {}
    yield from slabs(volume, *arguments)
cache.preprocessed_slabs = watched
code = main()
print("torch" in sys.modules)
sys.exit(code)
"""


def start(project, while_writing="pass", **options):
    """Run the command, with a line of Python in the midst of writing each entry."""
    command = [
        sys.executable,
        "-c",
        SCRIPT.format(while_writing),
        "-d",
        "1",
        "--root",
        project.root,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def test_the_command_plans_without_torch(tmp_path):
    project = Project(tmp_path)
    output, errors = start(project).communicate()
    assert (errors, output.splitlines()[-1]) == ("", "False")
    assert "3d: spacing 2 x 1 x 1 mm, patch 12 x 20 x 16" in output
    assert len(list(project.folder.glob("*/case_*.npz"))) == 6


@linux_only
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_command_leaves_no_worker_and_the_next_carries_on(stop, tmp_path):
    clean, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    process = start(project, "if 'case_03' in volume.name: print(flush=True); time.sleep(600)")
    process.stdout.readline()
    workers = psutil.Process(process.pid).children()
    process.send_signal(stop)
    _, errors = process.communicate(timeout=300)  # ends once no worker holds the pipes
    assert workers
    assert "Traceback" not in errors
    assert not list(project.folder.glob("*/case_03.npz"))
    assert stop == signal.SIGKILL or not list(project.folder.rglob(".partial*"))
    assert project.plan() == clean.plan()
    assert not list(project.folder.rglob(".partial*"))
    assert_same_arrays(clean, project)


@linux_only
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("os.kill(os.getpid(), 9)", "case_03 was killed"),
        ("raise OSError(28, 'No space left on device')", "case_03.npz: No space left"),
    ],
)
def test_a_failing_worker_ends_the_command_with_one_message(fault, named, tmp_path):
    process = start(Project(tmp_path), f"if 'case_03' in volume.name: {fault}")
    _, errors = process.communicate()
    assert (process.returncode, len(errors.splitlines())) == (1, 1)
    assert named in errors


def test_a_second_command_on_one_data_set_is_refused(tmp_path, capsys):
    project = Project(tmp_path, cases=2)
    with locked(project.folder):
        assert main(["-d", "1", "--root", str(tmp_path)]) == 1
    assert "Another autoseg command" in capsys.readouterr().err


def test_ranks_share_out_the_cases(tmp_path, monkeypatch):
    clean, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = []
    for rank in range(2):
        with monkeypatch.context() as patch:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": 2}
            for key, value in place.items():
                patch.setenv(key, str(value))
            processes.append(start(project, "print('made', volume.source.name)"))
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    for rank, output in enumerate(outputs):
        assert [n for n in range(6) if f"case_{n:02}" in output] == list(range(rank, 6, 2))
    assert project.load().plan == clean.plan()
    assert_same_arrays(clean, project)


def test_the_report_shows_the_data_and_keeps_names_as_text(tmp_path):
    project = Project(tmp_path, channels=("CT", "PET"))
    with project.edit("dataset.json") as description:
        description["labels"] = {"background": 0, "<b>x</b>": 1, "=1+1": 2, "unseen": 3}
    save_nifti(project.label(4), np.zeros((12, 20, 16), np.uint8))
    plan = project.plan()
    with open_page(project.folder / "report.html") as page:
        text = page.inner_text("main")
        assert page.locator("svg").count() == 8
    assert "<b>x</b>\t1\t5" in text
    assert "case_04\tthe label map is all background" in text
    assert f"the window, {plan.channels[0].low:g} to {plan.channels[0].high:g}" in text
    assert all(reason in text for reason in plan.reasons.values())


def test_workers_end_even_if_their_signal_is_lost(tmp_path):
    make_dataset(tmp_path, shape=(8, 16, 12))
    code = (
        "import multiprocessing.process, sys, autoseg;"
        "multiprocessing.process.BaseProcess.terminate = lambda _: None;"
        "autoseg.plan_and_preprocess(1, root=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], timeout=120, check=True)
    assert len(list(tmp_path.glob("preprocessed/*/cache_*/*.npz"))) == 6
