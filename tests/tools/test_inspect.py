"""The `inspect` command on runs, adapters and hints, and what the commands make of other trainers' adapters."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from acestep_lora import train
from acestep_lora.tools.synthetic import write_songs
from helpers import stop_after
from loaders import write_random_adapter


def test_inspect_a_run_and_its_adapter(configure, fit, cli, tmp_path):
    train(configure(adapter_type="lokr", val_split=0.2), listeners=[stop_after(3)])
    facts = json.loads(cli("inspect", tmp_path / "run", "--json").out)
    assert (facts["finished"], facts["step"], facts["total_steps"], facts["resumable"]) == (False, 3, 4, [3])
    fit(adapter_type="lokr", val_split=0.2, resume_from="latest")
    assert "finished: yes" in cli("inspect", tmp_path / "run").out
    facts = json.loads(cli("inspect", tmp_path / "run/final", "--json").out)
    assert (facts["adapter_type"], facts["modules"], facts["training"]["step"]) == ("lokr", 22, 4)
    assert facts["training"]["base_model"]["name"] == "acestep-v15-turbo"
    assert "as trained" in facts["loaders"]["official"] and "cannot" in facts["loaders"]["diffusers"]
    assert "lokr linear dim: 2" in cli("inspect", tmp_path / "run/checkpoints/step_000003").out


def test_inspect_says_which_songs_have_hints(cli, songs):
    assert "songs with hints: none" in cli("inspect", songs).out
    write_songs(songs, [30, 41], 64, hints=True)
    out = cli("inspect", songs).out
    assert "songs with hints: song_0000.pt, song_0001.pt\nsongs without hints: song_0002.pt," in out
    write_songs(songs, [30] * 5, 64, hints=True)
    assert "songs with hints: all" in cli("inspect", songs).out
    assert len(json.loads(cli("inspect", songs, "--json").out)["songs_with_hints"]) == 5


@pytest.mark.parametrize("key", ["modelspec.trigger_phrase", "hot_step_trigger"])
def test_another_trainers_trigger_word_survives(cli, tmp_path, key):
    theirs = write_random_adapter(tmp_path / "theirs", "lora")
    file = theirs / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, {key: "kvx"})
    cli("convert", theirs, tmp_path / "ours")
    cli("convert", theirs, tmp_path / "one.safetensors", "--for", "comfyui")
    cli("mix", "--adapter", theirs, "--output-dir", tmp_path / "mixed")
    for name in ("theirs", "ours", "one.safetensors", "mixed"):
        assert "trigger: kvx" in cli("inspect", tmp_path / name).out
    assert ModelCard.load(tmp_path / "ours/README.md").data.instance_prompt == "kvx"


@pytest.mark.parametrize(
    "line",
    [
        "inspect planner",
        "convert planner out",
        "convert planner out.safetensors --for comfyui",
        "merge --adapter planner --output-dir out",
        "mix --adapter planner --output-dir out",
    ],
)
def test_a_lora_of_the_planner_is_refused_as_what_it_is(cli, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "planner"
    folder.mkdir()
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{stem}.lora_A.weight": torch.ones(2, 64), f"{stem}.lora_B.weight": torch.ones(64, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, "task_type": "CAUSAL_LM"}))
    status, out, err = cli(*line.split())
    assert status == 2 and "for the planner" in err and "`convert`" not in out + err
    assert list(tmp_path.iterdir()) == [folder]
