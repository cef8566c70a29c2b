"""The public interface equals its snapshots. `cargo xtask interface` rewrites them."""

import inspect
import re

import fbgemm_gpu
import inference_scenario
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu.split_embedding_configs import SparseType

import interface


@pytest.mark.skipif(not (interface.ROOT / "interface").is_dir(), reason="the tests are not in the repository")
@pytest.mark.parametrize("file", interface.FILES)
def test_the_snapshot_is_current(file):
    found, kept = interface.FILES[file](), (interface.ROOT / file).read_text()
    assert found.splitlines() == kept.splitlines(), "if the change is meant, run `cargo xtask interface`"


def test_what_a_public_module_defines_is_exported_or_private():
    for module in interface.modules():
        own = {name for name, thing in vars(module).items() if inspect.getmodule(thing) is module and name[0] != "_"}
        assert own <= interface.exports(module).keys(), module.__name__


def test_no_operator_is_defined_past_the_list():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fbgemm")}
    assert registered == {schema.split("(")[0] for schema in fbgemm_gpu._operators.SCHEMAS}


@needs_script
def test_a_scripted_module_calls_only_stable_operators():
    def private_operators(kind):
        module, _ = inference_scenario.build("cpu", [kind], [4], index_remapping=[torch.arange(9)])
        return set(re.findall(r"fbgemm_rs::(\w+)", str(torch.jit.script(module).inlined_graph)))

    assert private_operators(SparseType.INT8) == set()
    # FBGEMM cannot look these tables up.
    assert private_operators(SparseType.BF16) == set(interface.SCRIPTED)
