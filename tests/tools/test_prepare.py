"""Songs in, sound out."""

import json
import weakref

import numpy as np
import pytest
import torch

from acestep_lora.base_model import find_model
from acestep_lora.tools.encoders import conditioning, vae
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.encoder import context_for
from acestep_lora.tools.songs import prepare
from acestep_lora.tools.songs.prompts import SongText
from helpers import edit_song, snapshot, tone, write_audio

pytestmark = pytest.mark.usefixtures("audio_install")
CPU = torch.device("cpu")


def stored(folder):
    names = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["samples"]
    return {song["metadata"].get("filename"): song for song in (torch.load(folder / name) for name in names)}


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


def test_inspect_tensors(cli, songs):
    (songs / "bad.pt").write_text("no")
    edit_song(songs / "song_0001.pt", metadata={"caption": "", "preprocess_mode": "lokr"})
    facts = json.loads(cli("inspect", songs, "--json").out)
    first = facts["songs"][0]
    assert (first["seconds"], first["condition_rows"], first["padded_rows"]) == (1.2, 12, 757)
    assert facts["song_count"] == 5 and facts["problems"][0].startswith("bad.pt") and len(facts["warnings"]) == 2
    assert "song_0000.pt: demo style, warm piano" in cli("inspect", songs).out
    assert cli("inspect", songs / "nothing").status == 2
