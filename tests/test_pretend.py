"""The CUDA branches, on the pretend device of pretend/. It shows logic, and nothing of speed or memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from helpers import ROOT, python

HERE = ROOT / "tests/pretend"
ON_THE_MUSIC = "test_the_music_trains_by_the_tuned_path_without_a_flag"
# On a T4 `auto` is already fp16. fp32 and offloading do not depend on the card, and run on the Ampere.
T4_TESTS = "not fp16 and not fp32 and not offloaded"


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the pretend device needs Linux and g++, to compile its shim")
    if torch.backends.cuda.is_built():
        pytest.skip("the pretend device needs a CPU build of torch")
    library = tmp_path_factory.mktemp("pretend") / "shim.so"
    torch_folder = Path(torch.__file__).parent
    words = ["g++", "-std=c++20", "-shared", "-fPIC", HERE / "shim.cpp", "-o", library, f"-I{torch_folder}/include"]
    words += [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch_folder}/lib"]
    subprocess.run(words, check=True)
    return library


@pytest.mark.parametrize(
    ("major", "chosen", "selection"),
    [
        pytest.param(8, ["test_gpu.py"], "", id="Ampere"),
        pytest.param(
            7,
            ["test_gpu.py", f"pretend/situations.py::{ON_THE_MUSIC}"],
            T4_TESTS,
            id="T4",
        ),
        pytest.param(8, ["pretend/situations.py"], "", id="situations"),
    ],
)
def test_on_the_pretend_device(shim, tmp_path, major, chosen, selection):
    """In a process of its own, because the device cannot be taken away again."""
    env = {"PRETEND_SHIM": str(shim), "PRETEND_MAJOR": str(major)}
    env["PYTHONPATH"] = os.pathsep.join([str(HERE), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    words = ["-m", "pytest", "-q", "-p", "pretend_cuda", "-p", "no:cacheprovider", "--basetemp", tmp_path / "files"]
    words += ["-m", "not real_kernels", "-k", selection, "--junitxml", tmp_path / "results.xml"]
    status, out, err = python(*words, *(f"tests/{one}" for one in chosen), cwd=ROOT, env=env)
    assert status == 0, out + err
    cases = list(ElementTree.parse(tmp_path / "results.xml").iter("testcase"))
    skipped = {case.get("name") for case in cases if case.find("skipped") is not None}
    assert len(cases) - len(skipped) > 15
    assert skipped <= (set() if os.environ.get("ACESTEP_REFERENCE_DIR") else {ON_THE_MUSIC})
