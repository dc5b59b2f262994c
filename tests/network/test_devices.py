import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch cannot emulate a device")
def test_a_model_on_a_device_without_float64_gives_what_it_gives_on_the_cpu():
    program = Path(__file__).with_name("device_without_float64.py")
    run = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
