"""Covers, by `sample --cover` and `compare --cover`."""

import shutil
import wave

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora.decoder import BaseModel
from acestep_lora.tools.audio import read_audio
from acestep_lora.tools.encoders import vae
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.encoder import context_for
from acestep_lora.tools.encoders.hints import Hinter
from acestep_lora.tools.encoders.parts import find_part
from acestep_lora.tools.models import find_model
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.sound.prompt import SECONDS_LIMITS
from acestep_lora.tools.synthetic import write_songs
from helpers import metrics, tone, write_audio

pytestmark = pytest.mark.usefixtures("audio_install")

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_durations(monkeypatch):
    """The VAE is slow, so these tests use less than the shortest --duration."""
    monkeypatch.setitem(SECONDS_LIMITS, "least", 0.04)


@pytest.fixture
def song(tmp_path):
    """Seven frames and a little more."""
    return write_audio(tmp_path / "my song.wav", tone(0.29))


@pytest.fixture
def sample(cli, install, tmp_path):
    def run(*words):
        flags = ["--caption", "piano", "--steps", 4, "--checkpoint-dir", install, "--precision", "fp32"]
        return cli("sample", *flags, "--output", tmp_path / "out.wav", *words)

    return run


@pytest.fixture
def sound(sample, tmp_path):
    def run(*words):
        outcome = sample(*words)
        assert (outcome.status, outcome.err) == (0, "")
        content = (tmp_path / "out.wav").read_bytes()
        (tmp_path / "out.wav").unlink()
        return content

    return run


def test_the_first_steps_get_the_hints_and_their_instruction_and_the_rest_neither(
    sound, song, model, install, monkeypatch
):
    calls = []
    velocity = BaseModel.velocity

    def watched(self, noisy, t, context, conditions):
        calls.append((context[0], conditions[0]))
        return velocity(self, noisy, t, context, conditions)

    monkeypatch.setattr(BaseModel, "velocity", watched)
    sound("--cover", song, "--cover-strength", 0.7)

    conditioner = Conditioner(find_model(str(model)), None, CPU)
    latents = vae.encode(vae.load_half(find_part("vae", str(install), None), "encoder", CPU), read_audio(song))
    hinted = Hinter(conditioner).load().context(latents), conditioner.condition(SongText("piano"), 0, hinted=True)
    plain = context_for(conditioner.silence, 7), conditioner.condition(SongText("piano"), 0)
    torch.testing.assert_close(calls, [hinted, hinted, plain, plain], rtol=0, atol=0)


def test_at_strength_zero_a_cover_is_a_plain_sample(sound, song):
    plain = sound("--model", "xl-base", "--duration", 0.28)
    assert sound("--model", "xl-base", "--cover", song, "--cover-strength", 0) == plain
    assert sound("--model", "xl-base", "--cover", song) != plain


@pytest.mark.parametrize(("words", "frames"), [([], 7), (["--duration", 0.15], 4), (["--duration", 9], 7)])
def test_the_length_is_the_songs_unless_the_duration_is_shorter(sample, song, tmp_path, words, frames):
    outcome = sample("--cover", song, *words)
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.getnframes() == frames * 1920
    assert ("ends with its song, after 0.28 s" in outcome.out) == (9 in words)


def test_a_song_over_the_limit_needs_a_duration(sample, song, monkeypatch):
    monkeypatch.setattr("acestep_lora.tools.sound.cover.SECONDS_LIMITS", {"most": 0.2})
    assert "over the limit of 0.2 seconds; give a shorter --duration" in sample("--cover", song).err
    assert sample("--cover", song, "--duration", 0.2).status == 0


def test_a_silent_song_is_mentioned(sample, tmp_path):
    assert "is silent" in sample("--cover", write_audio(tmp_path / "hush.wav", tone(0.1, level=0))).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cover", "gone.wav"], "gone.wav: it cannot be opened"),
        (["--cover", "notes.wav"], "notes.wav: it cannot be decoded"),
        (["--cover", "."], "it cannot be"),
        (["--cover", "my song.wav", "--cover-strength", 1.5], "at most 1"),
        (["--cover-strength", 0], "add --cover"),
        (["--cover", "my song.wav", "--output", "my song.wav"], "already exists"),
    ],
)
def test_what_cannot_be_covered(sample, song, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.wav").write_text("not audio")
    before = song.read_bytes()
    status, _, err = sample(*words)
    assert status == 2 and message in err
    assert song.read_bytes() == before and not (tmp_path / "out.wav").exists()


def test_a_model_without_the_tokenizer_is_refused_before_any_weights_load(sample, song, model, tmp_path, monkeypatch):
    folder = shutil.copytree(model, tmp_path / "stripped")
    tensors = load_file(model / "model.safetensors")
    save_file({key: one for key, one in tensors.items() if "tokenizer" not in key}, folder / "model.safetensors")
    assert sample("--model", folder, "--duration", 0.2, "--output", tmp_path / "plain.wav").status == 0
    monkeypatch.setattr(Conditioner, "load_text_encoder", lambda self: pytest.fail("the work began"))
    status, _, err = sample("--model", folder, "--cover", song)
    assert status == 2 and "lacks the audio tokenizer" in err


def test_compare_plays_each_cover_as_sample_does(fit, cli, sound, song, tmp_path):
    adapter = fit(max_steps=1).adapter_path
    cover = ["--caption", "piano", "--steps", 4, "--precision", "fp32", "--cover", song, "--cover-strength", 0.5]
    assert cli("compare", tmp_path / "run", "--output-dir", tmp_path / "page", *cover).status == 0
    assert sound(*cover, "--adapter", adapter, "--compare") == (tmp_path / "page/step_000001.wav").read_bytes()
    assert (tmp_path / "out.base.wav").read_bytes() == (tmp_path / "page/base.wav").read_bytes()
    assert "Covers of my song.wav, at a cover strength of 0.5" in (tmp_path / "page/compare.html").read_text("utf-8")


def test_a_page_of_covers_shows_the_losses_with_hints(fit, cli, song, tmp_path):
    fit(tensor_dir=write_songs(tmp_path / "hinted", [20, 20], 64, hints=True), max_steps=1, val_split=0.5)
    cover = ["--caption", "piano", "--steps", 1, "--cover", song]
    assert cli("compare", tmp_path / "run", "--output-dir", tmp_path / "page", *cover).status == 0
    page = (tmp_path / "page/compare.html").read_text("utf-8")
    [line] = metrics(tmp_path / "run", "val_loss")
    assert f">{1 - line['hinted_val_loss'] / line['hinted_base_val_loss']:+.2%} with hints<" in page
