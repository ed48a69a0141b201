"""The commands of docs/adapters.md and docs/report.md, run as they are written there."""

import shutil

import pytest
from huggingface_hub import ModelCard

from acestep_lora import load_adapter, load_decoder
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


def test_another_save(recipe, fit, model, tmp_path):
    fit("my_style", max_steps=2, save_every_steps=1)
    save = (tmp_path / "my_style/checkpoints/step_000001").rename(tmp_path / "my_style/checkpoints/step_000400")
    shutil.copy(tmp_path / "my_style/export/my_style.safetensors", tmp_path / "theirs.safetensors")
    recipe("Another save")
    exported = tmp_path / "my_style/export/my_style_step1_strength0_8"
    assert distance(output_of(model, exported), output_of(model, save, 0.8)) < 1e-5
    for name in ("theirs", "for_comfy.safetensors"):
        assert distance(output_of(model, tmp_path / name), output_of(model, tmp_path / "my_style")) == 0
    assert ModelCard.load(tmp_path / "theirs/README.md").data.base_model == "ACE-Step/Ace-Step1.5"


def test_which_adapter_and_how_strong(cli, recipe, fit, songs, tmp_path):
    fit("my_style", max_steps=1)
    write_random_adapter(tmp_path / "theirs", "lora")
    songs.rename(tmp_path / "other_tensors")
    (outcome,) = run_recipe(cli, "report.md", "Which adapter, and how strong")
    assert outcome.out.count(" at strength ") == 4


def test_inspecting_and_merging(recipe, model, tmp_path):
    drums = write_random_adapter(tmp_path / "drums", "lora")
    shutil.copy(drums / "adapter_model.safetensors", tmp_path / "theirs.safetensors")
    shutil.copytree(drums, tmp_path / "voice")
    recipe("Inspecting and merging")
    assert distance(output_of(tmp_path / "merged"), output_of(model, drums, 1.3)) < 0.01  # the model is in bf16
