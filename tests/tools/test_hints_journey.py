"""From audio through `prepare`, training and validation to a cover, by the commands of docs/hints.md."""

import json
import wave
from pathlib import Path

import pytest
import torch

from doc_commands import commands_under, run_recipe, work_in
from helpers import metrics, tone, write_audio


def write_album(songs):
    for number in range(songs):
        write_audio(Path(f"my_songs/{number}.wav"), tone(0.5, hertz=(220 * (number + 1), 330)))
        Path(f"my_songs/{number}.caption.txt").write_text(f"tone number {number}")
        Path(f"my_songs/{number}.lyrics.txt").write_text("[Instrumental]")


@pytest.mark.parametrize("variant", ["turbo", "xl-base"])
def test_from_audio_to_a_cover(cli, audio_install, tmp_path, monkeypatch, variant):
    work_in(tmp_path, audio_install, monkeypatch)
    write_album(3)
    write_audio(Path("demo.wav"), tone(0.48, hertz=(500, 700)))
    prepare, train, sample = commands_under("hints.md", "From songs to a cover")
    short_run = ["--rank", 4, "--lr", 0.01, "--max-steps", 2, "--val-every", 2, "--precision", "fp32"]
    for words in (
        [*prepare, "--model", variant],
        [*train, "--model", variant, *short_run],
        [*sample, "--steps", 2, "--precision", "fp32", "--compare"],
    ):
        outcome = cli(*words, "--device", "cpu")
        assert outcome.status == 0, outcome.err

    assert json.loads(Path("my_style/run_config.json").read_text())["hint_ratio"] == 0.5
    last = metrics("my_style", "val_loss")[-1]
    losses = {last[name] for name in ("val_loss", "base_val_loss", "hinted_val_loss", "hinted_base_val_loss")}
    assert len(losses) == 4
    with wave.open("cover.wav") as file:
        assert file.getnframes() == 12 * 1920
    assert Path("cover.wav").read_bytes() != Path("cover.base.wav").read_bytes()


def test_hints_are_added_to_tensors_as_the_docs_say(cli, audio_install, tmp_path, monkeypatch):
    work_in(tmp_path, audio_install, monkeypatch)
    write_album(1)
    assert cli("prepare", "my_songs", "--tensor-dir", "my_tensors", "--no-hints").status == 0
    run_recipe(cli, "hints.md", "Adding hints to tensors")
    [song] = Path("my_tensors").glob("*.pt")
    assert torch.load(song)["hinted_context_latents"].shape == (12, 128)
