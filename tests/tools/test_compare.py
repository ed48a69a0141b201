"""The `compare` command."""

import re
import shutil

import pytest

from acestep_lora.acestep_lora import train
from acestep_lora.run_folder import saved_step
from acestep_lora.speed import inference
from helpers import Page, distance, metrics, output_of, posix_only, printed_commands, snapshot, turning_bad

pytestmark = pytest.mark.usefixtures("audio_install")
PROMPT = ["--caption", "<b>zz</b> & é", "--duration", 1, "--steps", 2, "--precision", "fp32"]


@pytest.fixture
def compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *words, warning=""):
        result = cli("compare", tmp_path / "run", "--output-dir", tmp_path / name, *PROMPT, *words)
        assert result.status == 0 and warning in result.err and bool(result.err) == bool(warning)
        return Page(tmp_path / name, "compare.html")

    return run


def test_a_spread_of_saves_each_as_sample_plays_it(fit, cli, compare, tmp_path, monkeypatch):
    run = tmp_path / "run"
    fit(max_steps=8, save_every_steps=1, val_split=0.2, val_every=4, ema_decay=0.5)
    loads = []
    load_model = inference.load_packed
    monkeypatch.setattr(inference, "load_packed", lambda *arguments: loads.append(1) or load_model(*arguments))
    page = compare("out", "--saves", 4)
    assert len(loads) == 1
    assert page.links == ["base.wav", *(f"step_{step:06d}.wav" for step in (2, 4, 6, 8))]
    assert "<b>zz</b> & é" in page.text and "b" not in page.tags
    gains = [f"{1 - line['val_loss'] / line['base_val_loss']:+.2%}" for line in metrics(run, "val_loss")]
    assert re.findall(r"^[+-][\d.]+%$", page.text, re.MULTILINE) == gains  # steps 2 and 6 were not measured
    assert "checkpoints/step_000006/ema/" in page.text
    assert "final/ (step 8), recommended" in page.text and str(tmp_path) not in page.text

    adapter = run / "checkpoints/step_000006/ema"
    cli("sample", *PROMPT, "--adapter", adapter, "--compare", "--output", tmp_path / "a.wav")
    assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "out/step_000006.wav").read_bytes()
    assert (tmp_path / "a.base.wav").read_bytes() == (tmp_path / "out/base.wav").read_bytes()


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_several_strengths_with_and_without_offloading(fit, compare, quantize, tmp_path):
    fit(max_steps=2, save_every_steps=1, adapter_type="dora")
    for layers in (0, 2):
        memory = ["--quantize", quantize, "--offload-layers", layers]
        page = compare(str(layers), "--strength", 1, 0.5, *memory, warning="leave the slider at 1")
    assert "leave the slider at 1" in page.text
    files = snapshot(tmp_path / "0")
    assert files == snapshot(tmp_path / "2")
    assert page.links == ["base.wav", "step_000002.wav", "step_000002_strength_0.5.wav"]
    assert len({files[link] for link in page.links}) == 3


@posix_only
def test_strengths_are_played_on_the_recommended_save_and_each_row_exports_what_it_played(
    configure, cli, compare, model, tmp_path
):
    run = tmp_path / "run"
    train(configure(max_steps=3, val_split=0, val_every=1), **turning_bad(1))
    step = saved_step(run / "best")
    assert step < 3
    page = compare("out", "--strength", 1, 0.5)
    assert page.links == ["base.wav", f"step_{step:06d}.wav", f"step_{step:06d}_strength_0.5.wav"]
    assert page.text.count("% on learned songs") == 1  # nothing was measured at half strength
    lines = [words for words in printed_commands(page.text) if words[0] == "convert"]
    for words, name, strength in zip(lines, ["", "_strength0_5"], [1, 0.5], strict=True):
        assert cli(*words).status == 0
        exported = output_of(model, run / f"export/run_step{step}{name}")
        assert distance(exported, output_of(model, run / "best", strength)) < 1e-5


def test_a_users_own_base_wav_is_kept(fit, cli, compare, tmp_path):
    fit(max_steps=1)
    (tmp_path / "base.wav").write_text("my song")
    status, _, err = cli("compare", tmp_path / "run", "--output-dir", tmp_path, *PROMPT)
    assert status == 2 and "would be replaced" in err and (tmp_path / "base.wav").read_text() == "my song"
    assert compare("out").links == compare("out").links


def test_what_cannot_be_compared(fit, cli, songs, tmp_path):
    def refusal(run, output="out"):
        status, _, err = cli("compare", run, "--output-dir", tmp_path / output, *PROMPT)
        assert status == 2 and not (tmp_path / "out").exists()
        return err

    fit(max_steps=1)
    assert "not a run's folder" in refusal(songs)
    assert "is a file" in refusal(tmp_path / "run", output="run/report.html")
    (songs / "base.wav").touch()
    assert "base.wav is no part of a comparison" in refusal(tmp_path / "run", output=songs)
    for name in ("final", "checkpoints"):
        shutil.rmtree(tmp_path / "run" / name)
    assert "no saved adapter" in refusal(tmp_path / "run")
