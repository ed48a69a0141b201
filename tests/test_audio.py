"""Songs in, sound out."""

import json
import shutil
import wave
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora import load_decoder, train
from acestep_lora.model import Model
from acestep_lora.tools import conditioning, prepare, previews, vae
from acestep_lora.tools.audio import loudness, normalised, read_audio
from acestep_lora.tools.conditioning import Conditioner
from acestep_lora.tools.encoder import context_for
from acestep_lora.tools.parts import find_part
from acestep_lora.tools.prompts import SongText
from acestep_lora.tools.sampler import Sampling, generate
from acestep_lora.weights import find_model, load_null_condition
from helpers import distance, edit_song, same_adapter, snapshot, stop_after, tone, write_audio
from test_report import Page

pytestmark = pytest.mark.usefixtures("audio_install")
CPU = torch.device("cpu")


@pytest.fixture
def prepared(cli, install, tmp_path):
    def run(*words, source="audio", into="tensors"):
        return cli(
            "prepare",
            tmp_path / source,
            "--tensor-dir",
            tmp_path / into,
            "--checkpoint-dir",
            install,
            "--device",
            "cpu",
            *words,
        )

    return run


def stored(folder):
    names = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["samples"]
    return {song["metadata"].get("filename"): song for song in (torch.load(folder / name) for name in names)}


@pytest.mark.parametrize(("name", "sampling"), [("turbo", Sampling.usual(True)), ("xl-base", Sampling(12, 7))])
def test_the_encoder_and_the_samplers_match_the_official_implementation(reference, name, sampling):
    source = find_model(name, str(reference / "checkpoints"))
    expected = load_file(reference / f"expected/acestep-v15-{name}.safetensors")
    conditioner = Conditioner(source, None, CPU)
    encoder, timbre = conditioner.load_encoder()
    condition = encoder(*(expected[f"encoder.{part}_hidden_states"][0] for part in ("text", "lyric")), timbre)
    assert distance(condition, expected["encoder.output"][0]) < 1e-4
    model = Model(load_decoder(source.path), load_null_condition(source), "", CPU, torch.float32, torch.float32)
    noise = expected["sampler.noise"][0].float()
    latents = generate(model, noise, context_for(conditioner.silence, len(noise)), condition, sampling)
    assert distance(latents, expected["sampler.output"][0]) < 1e-4


def test_the_text_path_equals_transformers_own_loading(reference):
    from transformers import AutoModel, AutoTokenizer

    folder, text = reference / "checkpoints/Qwen3-Embedding-0.6B", SongText("calm", "la é")
    conditioner = Conditioner(find_model("turbo", str(folder.parent)), None, CPU)
    states = conditioner.text_states(conditioner.load_text_encoder(), text, 9)
    qwen, tokenizer = AutoModel.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    caption, lyrics = (
        tokenizer(one, return_tensors="pt").input_ids for one in (text.caption_prompt(9), text.lyric_prompt())
    )
    assert distance(states["caption"], qwen(caption).last_hidden_state[0]) < 1e-5
    assert torch.equal(states["lyrics"], qwen.embed_tokens(lyrics)[0])


def test_windows_equal_the_whole_file(install, monkeypatch):
    from diffusers import AutoencoderOobleck

    monkeypatch.setattr(vae, "WINDOW_FRAMES", 20)
    whole, source = AutoencoderOobleck.from_pretrained(install / "vae"), find_part("vae", str(install), None)
    audio, lengths = torch.randn(2, 57 * 1920 + 700), []
    encoder = vae.load_half(source, "encoder", CPU)
    encoder.register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[-1]))
    latents = vae.encode(encoder, audio)
    with torch.no_grad():
        assert distance(latents, whole.encode(audio[None]).latent_dist.mean[0].T) < 1e-4
        assert (
            distance(
                vae.decode(vae.load_half(source, "decoder", CPU), latents), whole.decode(latents.T[None]).sample[0]
            )
            < 1e-4
        )
    assert len(latents) == 57 and max(lengths) == 52 * 1920


@pytest.mark.parametrize(
    ("name", "rate", "hertz"),
    [("a.wav", 22050, [440]), ("a.flac", 96000, [440, 660, 100, 200, 300, 900])]
    + [(f"a.{suffix}", 44100, [440, 660]) for suffix in ("mp3", "M4A", "aac")]
    + [(f"a.{suffix}", 48000, [440, 660]) for suffix in ("ogg", "opus")],
)
def test_every_format_becomes_48_khz_stereo(tmp_path, capsys, name, rate, hertz):
    audio = read_audio(write_audio(tmp_path / name, tone(1, rate, hertz), rate))
    assert audio.shape[0] == 2 and 47900 < audio.shape[1] < 51000 and not capsys.readouterr().err
    assert (torch.fft.rfft(audio[:, 12000:36000]).abs().argmax(1) * 2).tolist() == (hertz * 2)[:2]
    assert audio[:, 12000:36000].std(1).tolist() == pytest.approx([0.3 / 2**0.5] * 2, rel=0.1)


def test_loudness_and_normalisation():
    sine = torch.from_numpy(tone(25, hertz=(997, 0), level=1))
    assert loudness(sine) == pytest.approx(-3.01, abs=0.02)  # the standard's own example
    assert loudness(torch.cat([sine, sine * 0.01], 1)) == pytest.approx(-3.01, abs=0.05)
    assert loudness(normalised(sine * 0.01, "loudness")) == pytest.approx(-14, abs=0.01)
    assert normalised(sine * 0.01, "peak").max() == pytest.approx(10 ** (-1 / 20))
    assert not normalised(sine * 0, "loudness").any()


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


def test_a_prepared_file_holds_generations_conditioning_without_padding(prepared, model, tmp_path):
    write_audio(tmp_path / "audio/a.wav", tone(1.5))
    (tmp_path / "audio/a.txt").write_text("caption: calm\nbpm: 90\nsig: 4/4\nlang: en\nlyrics: la")
    prepared("--trigger", "zz", "--max-duration", 1)
    song, conditioner = stored(tmp_path / "tensors")["a.wav"], Conditioner(find_model(str(model)), None, CPU)
    expected = conditioner.condition(SongText("zz, calm", "la", 90, "", "4", "en"), 1)
    assert torch.equal(song["encoder_hidden_states"], expected) and song["encoder_attention_mask"].all()
    assert torch.equal(song["context_latents"], torch.cat([conditioner.silence[:25], torch.ones(25, 64)], 1))
    assert song["target_latents"].shape == (25, 64) and song["attention_mask"].tolist() == [1.0] * 25
    facts = {"caption": "zz, calm", "duration": 1, "bpm": 90, "timesignature": "4", "is_instrumental": False}
    assert facts.items() < song["metadata"].items()


def test_a_comfyui_file_gives_its_folders_condition(install, tmp_path):
    from acestep_lora.tools.synthetic import write_model
    from helpers import TINY

    folder = write_model(tmp_path / "model", TINY | {"sliding_window": 128})
    tensors = {f"model.diffusion_model.{key}": one for key, one in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "aio.safetensors")
    conditioners = (
        Conditioner(find_model(str(path)), str(install), CPU) for path in (folder, folder / "aio.safetensors")
    )
    assert torch.equal(*(conditioner.condition(SongText("a"), 5) for conditioner in conditioners))


def test_a_second_run_redoes_only_what_changed(prepared, tmp_path, monkeypatch):
    encoded, audio = [], tmp_path / "audio"
    monkeypatch.setattr(prepare, "encode", lambda *arguments: encoded.append(1) or vae.encode(*arguments))
    for number, name in enumerate(("a.wav", "sub/a.wav", "b.wav")):
        write_audio(audio / name, tone(0.2, level=0.1 * (number + 1)))
    prepared()
    first = snapshot(tmp_path / "tensors")
    assert "(3 unchanged)" in prepared().out and snapshot(tmp_path / "tensors") == first and len(encoded) == 3
    (audio / "a.caption.txt").write_text("new")
    assert "(2 unchanged)" in prepared().out and len(encoded) == 3
    assert len(snapshot(tmp_path / "tensors").items() - first.items()) == 1
    (audio / "b.wav").rename(audio / "c.wav")
    assert (
        "leaves out b-" in prepared().out
        and len(encoded) == 3
        and set(stored(tmp_path / "tensors")) == {"a.wav", "c.wav"}
    )
    write_audio(audio / "c.wav", tone(0.3))
    assert "(2 unchanged)" in prepared().out and len(encoded) == 4
    assert "(0 unchanged)" in prepared("--model", "xl-base").out and len(encoded) == 4
    assert prepared("--normalize", "peak").status == 0 and len(encoded) == 7


def test_a_stopped_run_keeps_its_audio_and_one_model_is_loaded_at_a_time(prepared, tmp_path, monkeypatch):
    write_audio(tmp_path / "audio/a.wav", tone(0.2))
    loaded, fill = [], vae.fill

    def fill_alone(module, *arguments):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(module))
        return fill(module, *arguments)

    for owner in (vae, conditioning):
        monkeypatch.setattr(owner, "fill", fill_alone)
    assert prepared(into="whole").status == 0 and len(loaded) == 3
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Conditioner, "load_text_encoder", lambda self: 1 / 0)
        prepared()
    assert not list(tmp_path.glob("tensors/*.pt"))
    monkeypatch.setattr(prepare, "encode", lambda *arguments: pytest.fail("the audio was encoded again"))
    assert prepared().status == 0 and snapshot(tmp_path / "tensors") == snapshot(tmp_path / "whole")


def test_bad_songs_are_named_and_the_rest_go_on(prepared, songs, tmp_path):
    audio = tmp_path / "audio"
    write_audio(audio / "silent.wav", tone(0.2, level=0))
    write_audio(audio / "nan.wav", tone(0.2, level=np.nan))
    write_audio(audio / "blip.wav", tone(0.01))
    write_audio(audio / "wordy.wav", tone(0.2))
    (audio / "wordy.txt").write_text("caption: " + "very long " * 99 + "\nlyrics: " + "la " * 999)
    (audio / "text.mp3").write_text("no audio")
    (audio / "empty.flac").touch()
    status, _, err = prepared("--trigger", "zz", "--tag-position", "append", into="songs")
    assert status == 1 and "4 of 6 songs were left out" in err
    for text in (
        "silent.wav: it is silent",
        "silent.wav: it has no caption",
        "nan.wav: its samples hold NaN",
        "blip.wav: it is shorter",
    ):
        assert text in err
    for text in ("text.mp3: it cannot be decoded", "empty.flac: it cannot", "the caption is cut", "the lyrics are cut"):
        assert text in err
    kept = stored(songs)
    assert kept.keys() == {"silent.wav", "wordy.wav", None} and kept["wordy.wav"]["metadata"]["caption"].endswith(
        ", zz"
    )
    assert len(json.loads((songs / "manifest.json").read_text())["samples"]) == 7


def test_a_long_caption_is_cut_so_that_the_metas_survive(model):
    conditioner = Conditioner(find_model(str(model)), None, CPU)
    text = conditioner.fitted(SongText("曲 long " * 200, bpm=90), 30, "a")
    assert 245 < len(conditioner.tokens(text.caption_prompt(30))) <= 256 and text.bpm == 90


def test_official_tensors_are_repaired_into_a_new_folder(prepared, songs, model, tmp_path):
    latents = torch.load(songs / "song_0003.pt")["target_latents"]
    apart = {
        "caption": "calm",
        "custom_tag": "zz",
        "duration": 0,
        "lyrics": "la",
        "preprocess_mode": "lokr",
        "filename": "x",
    }
    edit_song(
        songs / "song_0003.pt",
        metadata=apart,
        context_latents=latents.repeat(1, 2),
        encoder_hidden_states=lambda old: old / 0,
    )
    edit_song(songs / "song_0001.pt", metadata={"caption": "zz, calm", "custom_tag": "zz", "filename": "y"})
    edit_song(songs / "song_0002.pt", metadata=None)
    before, result = snapshot(songs), prepared(source="songs")
    assert result.status == 1 and "song_0002.pt: it stores no caption" in result.err and snapshot(songs) == before
    repaired, conditioner = stored(tmp_path / "tensors"), Conditioner(find_model(str(model)), None, CPU)
    assert torch.equal(repaired["x"]["encoder_hidden_states"], conditioner.condition(SongText("zz, calm", "la"), 2))
    assert (
        torch.equal(repaired["x"]["target_latents"], latents.float())
        and "preprocess_mode" not in repaired["x"]["metadata"]
    )
    assert torch.equal(repaired["x"]["context_latents"], context_for(conditioner.silence, 56))
    assert repaired["y"]["metadata"]["caption"] == "zz, calm"
    assert prepared(source="songs", into="songs").status == 2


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


def test_previews_play_in_the_report_and_change_no_weight(configure, fit, tmp_path):
    settings = {"ema_decay": 0.9, "epochs": 4}
    train(configure(sample_every=2, **settings), listeners=[stop_after(7)])
    base = (tmp_path / "run/samples/base_song_0.wav").stat().st_mtime_ns
    result = fit(sample_every=2, resume_from="latest", **settings)
    assert same_adapter(result.adapter_path, fit("plain", **settings).adapter_path)
    names = [f"samples/{name}_song_{song}.wav" for name in ("base", "step_000012", "step_000006") for song in (0, 1)]
    assert (
        Page(tmp_path / "run").links == names and len({(tmp_path / "run" / name).read_bytes() for name in names}) == 6
    )
    assert (tmp_path / "run" / names[0]).stat().st_mtime_ns == base


def test_a_failed_preview_ends_no_run(fit, monkeypatch, capsys):
    monkeypatch.setattr(previews, "generate", lambda *arguments: 1 / 0)
    assert same_adapter(fit(sample_every=1, ema_decay=0.9).adapter_path, fit("plain", ema_decay=0.9).adapter_path)
    assert "a preview failed, and training goes on" in capsys.readouterr().err


def test_folders_share_a_tensor_folder_without_doubling_or_replacing_a_song(prepared, tmp_path):
    for number, name in enumerate(("audio/one/a.wav", "audio/two/b.wav", "third/a.wav")):
        write_audio(tmp_path / name, tone(0.2, level=0.1 * (number + 1)))
    manifest = tmp_path / "tensors/manifest.json"
    assert prepared(source="audio/one").status == prepared(source="audio/two").status == 0
    assert "came from elsewhere and is kept" in prepared(source="third").err
    assert json.loads(manifest.read_text())["num_samples"] == 2
    assert prepared("--trigger", "old").status == 0 and json.loads(manifest.read_text())["num_samples"] == 2


def test_repairing_replaces_the_trigger_word(prepared, songs):
    edit_song(songs / "song_0001.pt", metadata={"caption": "old, calm", "custom_tag": "old"})
    assert "): new, calm\n" in prepared("--trigger", "new", source="songs").out
