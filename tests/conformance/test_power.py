import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/suite_power.py"


@pytest.mark.slow
def test_a_sample_of_planted_faults_is_caught():
    command = [sys.executable, SCRIPT, "--faults", "100", "--seed", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "100 faults from seed 0" in result.stdout
