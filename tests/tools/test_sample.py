"""The `sample` command."""

import re
import shutil
import wave

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from acestep_lora.tools.sound import takes
from helpers import edit_song, snapshot, write_audio
from loaders import write_random_adapter

pytestmark = pytest.mark.usefixtures("audio_install")


def test_from_four_formats_through_prepare_train_and_sample(prepared, cli, install, tmp_path, monkeypatch):
    for suffix in ("wav", "flac", "mp3", "m4a"):
        write_audio(tmp_path / f"audio/{suffix} é.{suffix}", rate=44100)
        (tmp_path / f"audio/{suffix} é.caption.txt").write_text(f"a {suffix} tone")
    before, result = snapshot(tmp_path / "audio"), prepared("--trigger", "zz", "--model", "xl-base", "--instrumental")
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
    assert (
        "came from the XL model, but this one is 2B"
        in cli(*training, "--output-dir", tmp_path / "wrong", "--model", "turbo").err
    )
    assert cli(*training, "--output-dir", tmp_path / "run", "--model", "xl-base").err == ""

    def sample(name, *words):
        output = tmp_path / f"{name}.wav"
        output.unlink(missing_ok=True)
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


@pytest.fixture
def sample(cli, install, tmp_path):
    def run(*words):
        prompt = ["--caption", "piano", "--duration", 1, "--steps", 2, "--checkpoint-dir", install]
        (tmp_path / "a.wav").unlink(missing_ok=True)
        result = cli("sample", *prompt, "--precision", "fp32", "--output", tmp_path / "a.wav", *words)
        assert result.status == 0, result.err
        with wave.open(str(tmp_path / "a.wav")) as file:
            return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(float), result

    return run


def apart(audio, expected):
    return np.linalg.norm(audio - expected) / np.linalg.norm(expected)


def test_several_adapters_sound_as_when_merged(fit, cli, sample, tmp_path):
    adapters = ["--adapter", fit("a").adapter_path, fit("b", adapter_type="lokr").adapter_path]
    together, _ = sample(*adapters, "--strength", 0.5, 2)
    assert cli("merge", *adapters, "--strength", 0.5, 2, "--output-dir", tmp_path / "merged").status == 0
    merged, _ = sample("--model", tmp_path / "merged")
    swapped, _ = sample(*adapters, "--strength", 2, 0.5)
    assert apart(together, merged) < apart(swapped, merged) / 10


def test_a_missing_trigger_is_mentioned(fit, songs, sample, tmp_path):
    for song in songs.glob("*.pt"):
        edit_song(song, metadata={"caption": "piano", "custom_tag": "zz"})
    adapter = ["--adapter", fit(max_steps=1).adapter_path]
    _, first = sample(*adapter)
    assert 'lacks the trigger word "zz"' in first.err and f"Wrote {tmp_path / 'a.wav'}" in first.out
    _, second = sample(*adapter, "--caption", "zz, piano")
    assert second.err == ""


@pytest.mark.parametrize("name", ["a.wav", "a.base.wav"])
def test_no_file_is_replaced(cli, tmp_path, name):
    (tmp_path / name).write_text("my song")
    adapter = write_random_adapter(tmp_path / "adapter", "lora")
    status, _, err = cli("sample", "--caption", "a", "--adapter", adapter, "--compare", "--output", tmp_path / "a.wav")
    assert status == 2 and f"{name} already exists" in err
    assert (tmp_path / name).read_text() == "my song"


def test_none_of_several_trigger_words_is_missed(sample, tmp_path):
    adapter = write_random_adapter(tmp_path / "a", "lora", about={"triggers": ["aa", "bb", "cc"]})
    _, result = sample("--adapter", adapter, "--caption", "bb, piano")
    assert re.findall('trigger word "(.*)"', result.err) == ["aa", "cc"]


@pytest.mark.parametrize("name", ["a" * 300 + ".wav", "a file/a.wav"], ids=["too long", "below a file"])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(cli, install, tmp_path, monkeypatch, name):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(takes, "encode_prompts", lambda *arguments: pytest.fail("the work began"))
    status, _, err = cli("sample", "--caption", "a", "--checkpoint-dir", install, "--output", tmp_path / name)
    assert status == 2 and "cannot be written" in err


def test_a_lyrics_file_is_read_as_a_songs_is(sample, tmp_path):
    (tmp_path / "plain.txt").write_text("one\ntwo")
    (tmp_path / "timed.lrc").write_text("[ar:Someone]\n[la:en]\n[00:09.00]two\n[00:01.00]one", encoding="utf-16")
    timed, _ = sample("--lyrics-file", tmp_path / "timed.lrc")
    assert np.array_equal(timed, sample("--lyrics-file", tmp_path / "plain.txt", "--language", "en")[0])
    assert not np.array_equal(timed, sample("--lyrics-file", tmp_path / "timed.lrc", "--language", "fr")[0])


def test_a_lyrics_file_without_lyrics_is_mentioned(sample, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    assert "empty.txt holds no lyrics" in sample("--lyrics-file", tmp_path / "empty.txt")[1].err


def test_offloading_changes_no_sample(fit, sample):
    adapter = ["--adapter", fit(max_steps=2).adapter_path]
    kept = {}
    for quantize in ("none", "int8"):
        kept[quantize], _ = sample(*adapter, "--quantize", quantize)
        offloaded, result = sample(*adapter, "--quantize", quantize, "--offload-layers", 2)
        assert "offloading 2 of 2" in result.out and np.array_equal(offloaded, kept[quantize])
    assert 0 < apart(kept["int8"], kept["none"]) < 0.1


def test_fp16_survives_a_large_channel(model, sample, tmp_path):
    loud = shutil.copytree(model, tmp_path / "loud", ignore=shutil.ignore_patterns("model.safetensors"))
    weights = load_file(model / "model.safetensors")
    # The first layer's MLP then writes values beyond fp16's range into one channel of the stream.
    weights["decoder.layers.0.mlp.down_proj.weight"][3] *= 1000
    weights["decoder.layers.0.scale_shift_table"][0, 5, 3] = 500
    save_file(weights, loud / "model.safetensors")
    exact, _ = sample("--model", loud)
    half, _ = sample("--model", loud, "--precision", "fp16")
    assert 0 < apart(half, exact) < 0.05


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
