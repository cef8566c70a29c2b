"""Bad and unusual arguments give a right answer or a clear error, in every operator."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from abuse import table
from abuse.changes import Given
from abuse.judge import Fault, Judge


def test_every_operator_has_an_entry():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fbgemm")}
    assert registered == {entry.operator for entry in table.ENTRIES} | table.LEFT_OUT


def test_no_call_crashes_hangs_or_strays(device):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "abuse", device]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def unwritten(values):
    return torch.from_numpy(numpy.empty(5000))


def beyond(values):
    return values.as_strided([1], [1], values.storage_offset() + (-1 if values.data_ptr() % 4096 else 4))


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        (unwritten, "stray memory"),
        (lambda values: beyond(values).clone(), "stray memory"),
        (lambda values: beyond(values).fill_(1).clone(), "not the call's to write"),
        (lambda values: values[9], "unclear IndexError"),
    ],
)
def test_planted_faults_are_found(body, finding):
    body._schema = torch._C.parse_schema("planted(Tensor values) -> Tensor")
    with pytest.raises(Fault, match=finding):
        Judge(table.Entry("planted", None), body, []).check("data", [Given(torch.ones(4), "cpu")])
