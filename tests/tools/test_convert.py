"""The `convert` command, and its one file for ComfyUI."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from acestep_lora import InputError, load_adapter, load_decoder
from acestep_lora.settings import parse_setting
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import Command, decoder_inputs, distance, output_of, snapshot
from loaders import through_comfyui, write_random_adapter

pytestmark = pytest.mark.official_versions


def metadata_of(file):
    with safe_open(file, "pt") as stored:
        return stored.metadata()


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr", "decomposed lokr"])
def test_the_file_for_comfyui_is_right_there_and_here(cli, model, tmp_path, kind):
    about = {"trigger": "zq_style", "base_model": {"name": model.name}}
    folder = write_random_adapter(tmp_path / "ours", kind, about=about)
    file = tmp_path / "loras" / "mine.safetensors"
    assert cli("convert", folder, file, "--for", "comfyui", "--checkpoint-dir", model.parent).status == 0
    assert list(file.parent.iterdir()) == [file]
    for strength in (1, 0.5):
        for loader in (through_comfyui, load_adapter):
            adapted = loader(load_decoder(model), file, strength)
            assert distance(adapted(**decoder_inputs())[0], output_of(model, folder, strength)) < 1e-5

    before, after = (json.loads(cli("inspect", path, "--json").out) for path in (folder, file))
    assert after["trigger"] == "zq_style" and "as trained" in after["loaders"]["ComfyUI"]
    is_decomposed = kind in ("dora", "decomposed lokr")
    assert before["weight_decomposition"] == ("--for comfyui" in before["loaders"]["ComfyUI"]) == is_decomposed
    if is_decomposed:
        assert "rescaled for ComfyUI" in after["loaders"]["official"]
    assert cli("convert", file, tmp_path / "back").status == 0
    (tmp_path / "back/README.md").unlink()
    assert snapshot(tmp_path / "back") == snapshot(folder)


def test_without_the_rescaling_comfyui_is_wrong(model, tmp_path):
    folder = write_random_adapter(tmp_path / "ours", "decomposed lokr")
    assert (
        distance(through_comfyui(load_decoder(model), folder)(**decoder_inputs())[0], output_of(model, folder)) > 1e-3
    )


def test_readers_of_another_version_refuse_a_rescaled_file(cli, model, tmp_path):
    folder = write_random_adapter(tmp_path / "ours", "decomposed lokr")
    file = tmp_path / "mine.safetensors"
    cli("convert", folder, file, "--for", "comfyui", "--model", model)
    metadata = metadata_of(file)
    with pytest.raises(InputError):  # the check that earlier readers make of this setting
        parse_setting("lokr_weight_decompose", json.loads(metadata["lokr_config"])["weight_decompose"])
    newer = json.loads(metadata["acestep_lora_comfyui"]) | {"format_version": 2}
    save_file(load_file(file), tmp_path / "newer.safetensors", metadata | {"acestep_lora_comfyui": json.dumps(newer)})
    with pytest.raises(InputError, match="newer acestep-lora"):
        read_adapter(tmp_path / "newer.safetensors")


def test_a_config_that_happens_to_lie_beside_our_file_does_not_scale_it(cli, model, tmp_path):
    folder = write_random_adapter(tmp_path / "ours", "lora")
    file = tmp_path / "loras" / "mine.safetensors"
    cli("convert", folder, file, "--for", "comfyui")
    file.with_name("adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 16}))
    assert torch.equal(output_of(model, file), output_of(model, folder))


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("ours", [], "already holds an adapter"),
        ("pickled", [], "already holds an adapter"),
        ("pickled/adapter_model.bin", [], "is a file"),
        ("taken.safetensors", ["--for", "comfyui"], "already exists"),
        ("ours/lokr_weights.safetensors", ["--for", "comfyui"], "for their own"),
        ("mine", ["--for", "comfyui"], "end the name in .safetensors"),
        ("mine", ["--model", "turbo"], "only --for comfyui"),
    ],
)
def test_convert_writes_over_nothing_and_hides_nothing(cli, tmp_path, output, flags, message):
    folder = write_random_adapter(tmp_path / "ours", "lora")
    (tmp_path / "pickled").mkdir()
    for name in ("taken.safetensors", "pickled/adapter_model.bin"):
        (tmp_path / name).write_text("someone's adapter")
    before = snapshot(tmp_path)
    result = cli("convert", folder, tmp_path / output, *flags)
    assert result.status == 2 and message in result.err and snapshot(tmp_path) == before


@pytest.mark.parametrize("words", [["out"], ["out.safetensors", "--for", "comfyui"]])
def test_a_failed_write_is_not_reported_and_leaves_nothing(cli, tmp_path, monkeypatch, words):
    def full_disk(path):
        raise OSError("No space left on device")

    folder = write_random_adapter(tmp_path / "ours", "lora")
    monkeypatch.setattr("acestep_lora.checkpoint.flush_to_disk", full_disk)
    result = cli("convert", folder, tmp_path / words[0], *words[1:])
    assert result.status == 1 and "Wrote" not in result.out and list(tmp_path.iterdir()) == [folder]


def test_convert_warns_of_a_dot_in_the_folders_name(cli, tmp_path):
    folder = write_random_adapter(tmp_path / "ours", "lora")
    assert "the dot in the name" in cli("convert", folder, tmp_path / "v1.0").err


def test_a_files_name_is_enough_to_ask_for_comfyuis_form(cli, model, tmp_path):
    folder = write_random_adapter(tmp_path / "ours", "dora")
    cli("convert", folder, tmp_path / "asked.safetensors", "--for", "comfyui", "--model", model)
    cli("convert", folder, tmp_path / "named.safetensors", "--model", model)
    assert (tmp_path / "named.safetensors").read_bytes() == (tmp_path / "asked.safetensors").read_bytes()


def test_the_songs_fingerprints_of_an_older_file_are_dropped(cli, tmp_path):
    file = write_random_adapter(tmp_path / "old", "lora") / "adapter_model.safetensors"
    about = {"format_version": 1, "trigger": "zq", "settings": {}, "learned": {"songs": ["5eed5eed"], "complete": True}}
    save_file({key: one.clone() for key, one in load_file(file).items()}, file, {"acestep_lora": json.dumps(about)})
    out = tmp_path / "out"
    cli("convert", file, out / "folder")
    cli("convert", file, out / "one.safetensors", "--for", "comfyui")
    cli("mix", "--adapter", file, "--output-dir", out / "mixed")
    assert [read_adapter(path).about["trigger"] for path in out.iterdir()] == ["zq"] * 3
    assert b"5eed5eed" in file.read_bytes()
    assert not [name for name in snapshot(out) if b"5eed5eed" in (out / name).read_bytes()]


KILL_AFTER_THE_FIRST_MOVE = """
import os
move = os.replace
def move_and_die(source, target):
    move(source, target)
    if os.path.basename(os.path.dirname(target)) == "out":
        os._exit(9)
os.replace = move_and_die
"""


@pytest.mark.parametrize("command", ["convert", "mix", "merge"])
def test_a_command_that_was_killed_in_an_empty_folder_can_be_run_again(cli, model, tmp_path, command):
    adapter = write_random_adapter(tmp_path / "ours", "lora")
    words = (
        [command, adapter]
        if command == "convert"
        else [command, "--model", model, "--adapter", adapter, "--output-dir"]
    )
    out = tmp_path / "out"
    out.mkdir()
    assert Command([*words, out], tmp_path / "log", setup=KILL_AFTER_THE_FIRST_MOVE).status() == 9
    assert sum(path.is_file() for path in out.iterdir()) == 1
    assert cli(*words, out).status == cli(*words, tmp_path / "unbroken").status == 0
    assert snapshot(out) == snapshot(tmp_path / "unbroken")
    assert cli(*words, out).status == 2
