"""The shared library works without Python, as in a C++ server."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fbgemm_gpu
import inference_scenario
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LIBRARY = fbgemm_gpu.library_path()
RELEASES = Path(__file__).with_name("releases")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def python(code, *arguments):
    return run(sys.executable, "-c", code, *arguments)


@pytest.fixture(scope="session")
def server():
    """torch's headers take long to compile, so the program is kept for each source and installation of torch."""
    source, installed = Path(__file__).with_name("serve.cpp"), Path(torch.__file__).parent
    flags = ["-std=c++20", "-w", f"-I{installed}/include", f"-L{installed}/lib", f"-Wl,-rpath,{installed}/lib"]
    flags += ["-Wl,--allow-shlib-undefined,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10", "-ldl"]
    key = hashlib.sha256(f"{source.read_text()}{flags}{torch.__version__}".encode()).hexdigest()[:16]
    program = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "fbgemm-rs-tests", f"serve-{key}")
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        unfinished = program.with_suffix(f".{os.getpid()}")
        done = run(os.environ.get("CXX", "c++"), source, *flags, "-o", unfinished)
        assert done.returncode == 0, done.stderr
        unfinished.rename(program)
    return program


def serve(server, model, inputs, directory, libraries=(LIBRARY,)):
    """The program's outcome, and the model's output if there is one."""
    torch.save(tuple(inputs), directory / "inputs.pt")
    done = run(server, model, directory / "inputs.pt", directory / "output.pt", *libraries)
    return done, torch.load(directory / "output.pt", weights_only=False) if done.returncode == 0 else None


class Ranker(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        types, pruned = [SparseType.INT8, SparseType.INT4], [inference_scenario.remapping(), None]
        self.bags, _ = inference_scenario.build(device, types, [16, 8], index_remapping=pruned)

    def forward(self, indices, lengths, dense):
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        pooled = self.bags(indices, offsets)
        merged = torch.ops.fbgemm.merge_pooled_embeddings([pooled, dense], dense.size(0), dense.device, 1)
        users = torch.tensor([0, 3, 7], device=dense.device)
        return torch.ops.fbgemm.jagged_softmax(merged, users, 4)[0]


def ranking(device, directory):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch cannot script a model")
    model = Ranker(device)
    torch.jit.save(torch.jit.script(model), directory / "model.pt")
    indices, offsets, _ = inference_scenario.batch(device, 2)
    return model, [indices, offsets.diff(), torch.randn(7, 3, device=device)]


def test_a_cpp_program_serves_a_quantized_model(server, device, tmp_path):
    model, inputs = ranking(device, tmp_path)
    done, output = serve(server, tmp_path / "model.pt", inputs, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert_close(output, model(*inputs), rtol=0, atol=0)
    assert "python" not in re.sub(r"=>.*", "", run("ldd", server).stdout)


def test_a_cpp_program_catches_an_operators_error(server, tmp_path):
    _, (indices, lengths, dense) = ranking("cpu", tmp_path)
    done, _ = serve(server, tmp_path / "model.pt", [indices, lengths, dense[:5]], tmp_path)
    assert done.returncode == 1 and "merge_pooled_embeddings: `uncat_dim_size` must be 7, but is 5" in done.stderr


@pytest.mark.parametrize("release", sorted(RELEASES.glob("*")), ids=lambda release: release.name)
def test_a_cpp_program_serves_the_models_of_releases(server, release, tmp_path):
    values = torch.load(release / "values.pt")
    done, output = serve(server, release / "scripted.pt", values["batches"]["inference"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert_close(output, values["results"][0]["inference"])


def test_the_library_has_no_symbol_of_python():
    symbols = [line.split()[-1] for line in run("nm", "--dynamic", LIBRARY, check=True).stdout.splitlines()]
    assert "fbgemm_rs_call" in symbols and not [name for name in symbols if re.match("_?Py", name)]


def test_loading_defines_and_implements_every_operator():
    code = """
import sys, torch
torch.ops.load_library(sys.argv[1])
for name in torch._C._dispatch_get_all_op_names():
    if name.startswith("fbgemm"):
        namespace, own = name.split("::")
        has = lambda key: torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        is_composite = has("CompositeExplicitAutograd") or has("CompositeImplicitAutograd")
        assert is_composite or (has("CPU") and has("CUDA")), name
        print(name, getattr(getattr(torch.ops, namespace), own).default.tags == [torch.Tag.pt2_compliant_tag])
assert "fbgemm_gpu" not in sys.modules
"""
    done = python(code, LIBRARY)
    assert done.returncode == 0, done.stderr
    is_tagged = dict(line.split() for line in done.stdout.splitlines())
    with_python = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fbgemm")}
    # This one calls a Python module from a compiled graph of training.
    needs_python = {"fbgemm_rs::prepare_lookup"}
    # FBGEMM defines its `sll` operators in Python, and these are composed there of ours. The overload is for vLLM.
    needs_python |= {f"fbgemm::sll_jagged_{name}" for name in ("dense_bmm", "jagged_bmm", "softmax")}
    needs_python |= {f"fbgemm::sll_jagged_{name}" for name in ("dense_elementwise_add", "dense_flash_attention")}
    needs_python |= {"fbgemm::sll_jagged_flash_attention_basic", "fbgemm::sll_multi_head_jagged_flash_attention"}
    assert with_python - is_tagged.keys() == needs_python | {"fbgemm::f4f4bf16.use_mx"}
    assert {name for name in is_tagged if is_tagged[name] != "True"} == {
        "fbgemm::lengths_range_out",
        "fbgemm::zipf_cuda",
    }


def test_the_package_can_be_imported_after_its_library():
    code = "import sys, torch; torch.ops.load_library(sys.argv[1]); import fbgemm_gpu"
    done = python(code, LIBRARY)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_library_without_torch_says_so():
    done = python("import ctypes, sys; ctypes.CDLL(sys.argv[1])", LIBRARY)
    assert done.returncode == 0 and "libtorch must be loaded before this library" in done.stderr


def test_a_second_copy_is_refused(tmp_path):
    code = "import sys, torch; torch.ops.load_library(sys.argv[1]); import fbgemm_gpu"
    done = python(code, shutil.copy(LIBRARY, tmp_path))
    assert re.search("ImportError: .*Is FBGEMM, or another fbgemm-rs, loaded?", done.stderr)
