"""The commands of docs/adapters.md, run as they are written there."""

import shutil

import pytest
from huggingface_hub import ModelCard

from acestep_lora import load_adapter, load_decoder
from acestep_lora.tools.adapters.reading import read_adapter
from doc_commands import run_recipe, work_in
from helpers import decoder_inputs, distance, output_of
from loaders import write_random_adapter


@pytest.fixture
def recipe(cli, install, tmp_path, monkeypatch):
    work_in(tmp_path, install, monkeypatch)
    return lambda heading: run_recipe(cli, "adapters.md", heading)


def test_mixing(recipe, model, tmp_path):
    voice = write_random_adapter(tmp_path / "voice", "lora")
    drums = write_random_adapter(tmp_path / "drums", "lokr")
    dora = write_random_adapter(tmp_path / "my_dora", "dora")
    recipe("Mixing")
    together = load_adapter(load_adapter(load_decoder(model), voice, 0.8), drums, 0.5)
    assert distance(output_of(model, tmp_path / "band"), together(**decoder_inputs())[0]) < 1e-5
    assert distance(output_of(model, tmp_path / "gentle"), output_of(model, dora, 0.5)) < 1e-5


def test_sharing(recipe, fit, tmp_path):
    fit("my_style", val_split=0.2, max_steps=1)
    recipe("Sharing")
    assert ModelCard.load(tmp_path / "my_band/README.md").data.base_model == "ACE-Step/Ace-Step1.5"
    assert read_adapter(tmp_path / "my_band").about == read_adapter(tmp_path / "my_style/best").about


def test_a_name_of_its_own(recipe, model, tmp_path):
    final = write_random_adapter(tmp_path / "lora_output/final", "lora")
    recipe("A name of its own")
    for name in ("adapters/my_band", "my_band.safetensors"):
        assert distance(output_of(model, tmp_path / name), output_of(model, final)) == 0


def test_inspecting_and_merging(recipe, model, tmp_path):
    drums = write_random_adapter(tmp_path / "drums", "lora")
    shutil.copy(drums / "adapter_model.safetensors", tmp_path / "theirs.safetensors")
    recipe("Inspecting and merging")
    assert distance(output_of(tmp_path / "merged"), output_of(model, drums, 1.3)) < 0.01  # the model is in bf16
