import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
def test_a_mutation_of_each_file_ends_in_a_result_or_a_refusal():
    from benchmarks.mutations import TARGETS

    command = [sys.executable, "-m", "benchmarks.mutations", "--count", str(len(TARGETS))]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "model.json" in done.stdout
