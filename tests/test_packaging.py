"""The ways of using the project: installed, vendored, and as the docs show."""

import graphlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from acestep_lora.settings import OPTIONS, flag
from helpers import ROOT, metrics, python


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "acestep-lora"
    for name in ("speed", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in [*ROOT.glob("*.py"), *(ROOT / name for name in ("setup.cfg", "pyproject.toml", "README.md"))]:
        shutil.copy(file, folder)
    return folder


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@needs_git
def test_installed_outside_the_checkout(checkout, songs, tmp_path):
    """From git, for which pip builds a wheel and installs that."""
    offline, site = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"], tmp_path / "site"
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        subprocess.run(["git", *words.split()], cwd=checkout, check=True, capture_output=True)
    package = f"git+{checkout.as_uri()}"
    installed = python("-m", "pip", "install", *offline, "--target", site, package)
    assert installed.status == 0, installed.err
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"acestep_lora", "bin"}
    metadata = next(site.glob("*.dist-info/METADATA")).read_text(encoding="utf-8")
    needs = {name.replace("_", "-") for name in re.findall(r"(?m)^Requires-Dist: ([\w-]+)[^;\n]*$", metadata)}
    come_with_peft = {"huggingface-hub", "filelock", "psutil"}
    assert needs == {"torch", "safetensors", "peft", "lycoris-lora", "numpy", "tqdm"} | come_with_peft

    (site / "acestep_lora/tools/__init__.py").write_text("print('the installed copy')")
    command = next(site.glob("bin/acestep-lora*"))
    status, out, err = python(command, "inspect", songs, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert status == 0 and "the installed copy" in out and "song count: 5" in out, err


@pytest.mark.skipif(os.name == "nt", reason="the copy command is for a POSIX shell")
def test_the_docs_examples_run_vendored_beside_a_hosts_own_modules(checkout, install, songs, tmp_path):
    host = tmp_path / "host"
    shutil.copytree(songs, host / "tensors")
    for name in ("data", "checkpoint", "model", "tools"):
        (host / f"{name}.py").write_text("OWNER = 'host'")
    subprocess.run(examples("vendoring.md", "sh")[0], shell=True, cwd=host, check=True)
    assert not (host / "acestep_lora/tools").exists()
    checks = """
import sys, types, torch, acestep_lora, data, checkpoint, model
assert acestep_lora.__file__.endswith("host/acestep_lora/__init__.py")
assert data.OWNER == checkpoint.OWNER == model.OWNER == "host"
loaded = types.SimpleNamespace(decoder=acestep_lora.load_decoder("turbo"), null_condition_emb=torch.zeros(1, 1, 64))
assert train_in_app(loaded, "tensors", "in_app", threading.Event()).exists()
assert not [name for name in sys.modules if name.startswith(("acestep_lora.tools", "lightning", "av."))]
"""
    code = "\n".join([*examples("vendoring.md", "python"), *examples("debugging.md", "python"), checks])
    (host / "main.py").write_text(
        code.replace("TrainConfig(tensor_dir=", "TrainConfig(epochs=2, tensor_dir="), encoding="utf-8"
    )
    env = {"ACESTEP_CHECKPOINTS_DIR": str(install), "PYTHONBREAKPOINT": "builtins.print"}
    status, _, err = python("main.py", cwd=host, env=env)
    assert status == 0, err
    assert [len(line["draws"]) for line in metrics(host / "debug_output")] == [1] and len(
        metrics(host / "weighted")
    ) == 4
    assert (len(metrics(host / "lora_plus")), len(metrics(host / "own_data"))) == (10, 2)
    assert not list(host.rglob("report.html"))

    script = ["acestep_lora/acestep_lora.py"]
    assert python(*script, "--tensor-dir", "tensors", "--max-steps", 1, cwd=host, env=env).status == 0
    assert "needs the project's tools/ folder" in python(*script, "demo", cwd=host).err


def test_importing_does_nothing_and_claims_no_other_name(tmp_path):
    code = f"""
import logging, signal, sys, torch
state = lambda: (torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT), list(logging.root.handlers))
before = state()
sys.path.insert(0, {str(ROOT)!r})
from acestep_lora import TrainConfig, load_adapter, load_decoder, train
assert state() == before
assert not {{"data", "checkpoint", "tools", "diffusers", "transformers", "accelerate"}} & set(sys.modules)
# What a plain training command and the speed benchmark load must not need any extra either.
import acestep_lora.tools.listeners, acestep_lora.tools.switching, acestep_lora.tools.demo, benchmarks.speed
assert not {{"av", "bitsandbytes", "diffusers"}} & set(sys.modules)
"""
    assert python("-c", code, "--not-a-flag", cwd=tmp_path) == (0, "", "") and not os.listdir(tmp_path)


def test_the_top_level_files_import_no_framework():
    lines = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("*.py"))
    imported = set(re.findall(r"(?m)^\s*(?:from|import) (\w+)", lines)) - sys.stdlib_module_names
    assert imported == {
        "torch",
        "safetensors",
        "peft",
        "lycoris",
        "numpy",
        "tqdm",
        "huggingface_hub",
        "bitsandbytes",
        "filelock",
        "prodigyopt",
    }


def test_the_docs_name_every_flag_and_their_links_hold():
    pages = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
    assert not [name for name in OPTIONS if not re.search(flag(name) + r"(?![\w-])", "".join(pages.values()))]
    links = [page.parent / link for page, text in pages.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert links and not [link for link in links if not link.exists()]


def test_imports_point_one_way():
    order = ["acestep_lora", "injection", "data", "decoder", "run_folder", "checkpoint", "settings", "runtime"]
    assert set(order) == {file.stem for file in ROOT.glob("*.py")} - {"__init__"}
    for place, name in enumerate(order):
        imported = re.findall(r"(?m)^\s*from \.(\w*)", (ROOT / f"{name}.py").read_text("utf-8"))
        assert set(imported) <= set(order[place + 1 :]), name
    assert not [file for file in ROOT.glob("speed/*.py") if "..tools" in file.read_text("utf-8")]


def test_the_packages_of_tools_import_each_other_without_a_cycle():
    packages = {folder.name for folder in (ROOT / "tools").iterdir() if (folder / "__init__.py").exists()}
    imports = {}
    for package in packages:
        source = "".join(file.read_text("utf-8") for file in (ROOT / "tools" / package).glob("*.py"))
        imports[package] = packages.intersection(re.findall(r"from \.\.(\w+)", source))
    assert sorted(graphlib.TopologicalSorter(imports).static_order()) == sorted(packages)
