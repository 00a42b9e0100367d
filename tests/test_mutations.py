import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
def test_two_mutations_of_each_file_end_in_a_result_or_a_refusal():
    command = [sys.executable, "-m", "benchmarks.mutations", "--count", "20"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "model.json" in done.stdout
