"""Bad and unusual arguments give a right answer or a clear error, in every operator."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from abuse import table


def test_every_operator_has_an_entry():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fbgemm")}
    assert registered == {entry.operator for entry in table.ENTRIES} | table.LEFT_OUT


def test_no_call_crashes_hangs_or_strays(device):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "abuse", device]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
