"""The `sample` command."""

import shutil
import wave

import numpy as np
import pytest

from helpers import snapshot, write_audio

pytestmark = pytest.mark.usefixtures("audio_install")


def test_from_four_formats_through_prepare_train_and_sample(prepared, cli, install, tmp_path, monkeypatch):
    for suffix in ("wav", "flac", "mp3", "m4a"):
        write_audio(tmp_path / f"audio/{suffix} é.{suffix}", rate=44100)
        (tmp_path / f"audio/{suffix} é.caption.txt").write_text(f"a {suffix} tone")
    before, result = snapshot(tmp_path / "audio"), prepared("--trigger", "zz", "--model", "xl-base")
    assert (result.status, result.err) == (0, "") and "zz, a mp3 tone" in result.out
    assert snapshot(tmp_path / "audio") == before
    training = [
        "--tensor-dir",
        tmp_path / "tensors",
        "--checkpoint-dir",
        install,
        "--rank",
        4,
        "--lr",
        0.01,
        "--epochs",
        2,
    ]
    assert "came from the XL model, but this one is 2B" in cli(*training, "--output-dir", tmp_path / "wrong").err
    assert cli(*training, "--output-dir", tmp_path / "run", "--model", "xl-base").err == ""

    def sample(name, *words):
        output = tmp_path / f"{name}.wav"
        result = cli("sample", "--caption", "zz", "--duration", 1.2, "--steps", 3, "--output", output, *words)
        assert (result.status, result.err) == (0, "")
        return output.read_bytes()

    adapter = ["--adapter", tmp_path / "run/final"]
    adapted, base = sample("a", *adapter, "--compare"), (tmp_path / "a.base.wav").read_bytes()
    assert adapted == sample("b", *adapter) != base
    assert base == sample("c", *adapter, "--strength", 0) == sample("d", "--model", install / "acestep-v15-xl-base")
    (tmp_path / "lyrics.txt").write_text("la", encoding="utf-16")
    for change in (["--seed", 1], ["--lyrics-file", tmp_path / "lyrics.txt"], ["--bpm", 90], ["--guidance", 1]):
        assert sample("e", *adapter, *change) != adapted
    moved = shutil.copytree(tmp_path / "run/final", tmp_path / "a/b/c/d/moved")
    assert sample("f", "--adapter", moved, "--checkpoint-dir", install) == adapted
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert (file.getnchannels(), file.getframerate(), file.getnframes()) == (2, 48000, 57600)
        assert np.abs(np.frombuffer(file.readframes(57600), "<i2")).max() == round(32767 * 10 ** (-1 / 20))


def test_the_published_layout_goes_from_tensors_to_sound(reference, cli, tmp_path):
    found = ["--checkpoint-dir", reference / "checkpoints"]
    assert cli("prepare", reference / "tensors", "--tensor-dir", tmp_path / "repaired", *found).status == 0
    adapter = ["--adapter", reference / "official_adapters/lokr_dora"]
    assert (
        cli("sample", "--caption", "a", "--duration", 1, "--output", tmp_path / "a.wav", *adapter, *found).status == 0
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [("--output a.mp3", ".wav"), ("--compare", "--adapter"), ("--bpm fast", "--bpm"), ("--duration 0", "at least 1")],
)
def test_wrong_sample_flags(cli, words, message):
    status, _, err = cli("sample", "--caption", "a", "--output", "a.wav", *words.split())
    assert status == 2 and message in err
