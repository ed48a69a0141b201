"""The hints that `prepare` makes."""

import os
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora import train
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.hints import Hinter
from acestep_lora.tools.models import find_model
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.songs.tensor_folder import HINT_KEYS
from helpers import edit_song, same_adapter, snapshot, stop_after
from preparing import (
    as_an_earlier_release_wrote,
    assert_same_tensors,
    forbid_encoding_audio,
    stored,
    without_the_vae,
    write_songs,
    write_texts,
)

pytestmark = pytest.mark.usefixtures("audio_install", "one_song")


@pytest.fixture
def one_song(tmp_path, monkeypatch):
    without_the_vae(monkeypatch)
    write_songs(tmp_path / "audio", "a.wav")
    write_texts(tmp_path / "audio", {"a.txt": "caption: calm\nbpm: 90\nkey: Am\nlang: en\nlyrics: la"})


def conditioner_of(model):
    return Conditioner(find_model(str(model)), None, torch.device("cpu"))


def without_hints(song):
    return {key: value for key, value in song.items() if key not in HINT_KEYS}


@pytest.mark.parametrize("variant", ["model", "xl_model"])
def test_hints_from_audio_are_the_tokenizers_with_the_second_instruction(prepared, tmp_path, request, variant):
    model = request.getfixturevalue(variant)
    assert prepared("--trigger", "zz", "--model", model).status == 0
    song = stored(tmp_path / "tensors")["a.wav"]
    conditioner = conditioner_of(model)
    text = SongText("zz, calm", "la", 90, "A minor", "", "en")
    assert torch.equal(song["hinted_encoder_hidden_states"], conditioner.condition(text, 0, hinted=True))
    assert song["hinted_encoder_attention_mask"].all()
    assert torch.equal(song["hinted_context_latents"], Hinter(conditioner).load().context(song["target_latents"]))


@pytest.mark.parametrize("source", ["audio", "tensors"])
def test_an_older_folder_gains_the_same_hints_and_keeps_its_tensors(prepared, tmp_path, monkeypatch, source):
    write_texts(tmp_path / "audio", {"a.caption.txt": "very long " * 99})
    flags = ["--trigger", "zz", "--tag-position", "append"]
    prepared(*flags, into="at once")
    prepared(*flags, "--no-hints")
    as_an_earlier_release_wrote(tmp_path / "tensors", is_the_first=True)
    before = stored(tmp_path / "tensors")["a.wav"]
    forbid_encoding_audio(monkeypatch)
    assert prepared("--hints", source=source).status == 0
    after = stored(tmp_path / "tensors")["a.wav"]
    assert_same_tensors(without_hints(after), before)
    assert_same_tensors(after, stored(tmp_path / "at once")["a.wav"])


def test_another_tools_files_gain_hints_in_place_under_their_own_mask(prepared, songs, model):
    path = songs / "song_0000.pt"
    edit_song(path, attention_mask=(torch.arange(30) >= 4).float(), their_own_key=torch.ones(2))
    before = torch.load(path)
    assert prepared("--hints", source="songs", into="songs").status == 0
    after = torch.load(path)
    assert_same_tensors(without_hints(after), before)
    assert after["metadata"] == before["metadata"]
    expected = Hinter(conditioner_of(model)).load().context(before["target_latents"][4:])
    assert torch.equal(after["hinted_context_latents"][4:], expected)
    assert not (songs / "manifest.json").exists()


def test_a_file_without_its_text_is_named_and_the_rest_get_hints(prepared, songs):
    edit_song(songs / "song_0001.pt", metadata=None)
    edit_song(songs / "song_0002.pt", metadata={"caption": "calm"})
    before = snapshot(songs)
    status, _, err = prepared("--hints", source="songs", into="songs")
    assert status == 1
    assert "2 of 5 songs were left out" in err
    assert "song_0001.pt: it stores no caption or lyrics" in err
    assert "song_0002.pt: it stores no lyrics" in err
    assert {name for name, _ in before.items() & snapshot(songs).items()} == {"song_0001.pt", "song_0002.pt"}


def test_a_folder_keeps_hints_or_their_lack_until_it_is_told(prepared, tmp_path):
    def with_hints():
        return {name for name, song in stored(tmp_path / "tensors").items() if song.keys() >= set(HINT_KEYS)}

    prepared("--no-hints")
    write_songs(tmp_path / "more", "b.wav", "c.wav")
    (tmp_path / "more/b.wav").unlink()
    prepared("--instrumental", source="more")
    prepared()
    assert with_hints() == set()
    prepared("--hints", source="tensors")
    write_texts(tmp_path / "audio", {"a.txt": "caption: edited\nlyrics: la"})
    prepared()
    assert with_hints() == {"a.wav", "c.wav"}
    prepared("--no-hints")
    assert with_hints() == {"c.wav"}


def test_the_tokenizer_is_loaded_only_for_hints_that_are_lacking(prepared, tmp_path, monkeypatch):
    prepared()
    before = snapshot(tmp_path / "tensors")
    monkeypatch.setattr(Hinter, "load", lambda self: pytest.fail("the tokenizer was loaded"))
    assert "(1 unchanged)" in prepared().out
    assert "(1 unchanged)" in prepared("--hints", source="tensors").out
    assert snapshot(tmp_path / "tensors") == before
    assert prepared("--no-hints", into="plain").status == 0


@pytest.mark.parametrize("source", ["audio", "tensors"])
def test_damaged_hints_are_made_again(prepared, tmp_path, monkeypatch, source):
    prepared()
    good = stored(tmp_path / "tensors")["a.wav"]
    edit_song(next(tmp_path.glob("tensors/*.pt")), hinted_context_latents=lambda old: old * torch.nan)
    forbid_encoding_audio(monkeypatch)
    assert prepared("--hints", source=source).status == 0
    assert_same_tensors(stored(tmp_path / "tensors")["a.wav"], good)


def test_hints_in_place_come_from_the_folders_model_and_no_other_family(prepared):
    prepared("--no-hints", "--model", "xl-base")
    assert "prepared for another model" in prepared("--hints", "--model", "turbo", source="tensors").err
    assert "xl-base" in prepared("--hints", source="tensors").out


def test_a_model_without_the_tokenizer_gives_no_hints_and_says_so(prepared, model, tmp_path):
    shutil.copytree(model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if "tokenizer." not in name}
    save_file(kept, tmp_path / "model/model.safetensors")
    status, _, err = prepared("--hints", "--model", tmp_path / "model")
    assert status == 2
    assert "lacks the audio tokenizer" in err
    assert not (tmp_path / "tensors").exists()
    assert "the songs get no hints" in prepared("--model", tmp_path / "model").out
    assert not stored(tmp_path / "tensors")["a.wav"].keys() & set(HINT_KEYS)


def test_a_folder_that_gains_hints_in_place_takes_no_other_change(prepared, songs):
    before = snapshot(songs)
    status, _, err = prepared("--hints", "--trigger", "zz", source="songs", into="songs")
    assert status == 2
    assert "for --trigger zz, give another --tensor-dir" in err
    assert snapshot(songs) == before


@pytest.mark.skipif(os.name == "nt", reason="the printed command is split as a POSIX shell would")
def test_the_command_that_training_prints_makes_the_hints(cli, flags):
    refusal = cli(*flags, "--hint-ratio", 0.5).err
    _, *words = shlex.split(refusal.partition("To make them, run:")[2])
    assert cli(*words).status == 0
    assert cli(*flags, "--hint-ratio", 0.5).status == 0


def test_a_run_resumes_exactly_after_its_folder_has_gained_hints(prepared, songs, configure, fit):
    unbroken = fit("unbroken").adapter_path
    train(configure(), listeners=[stop_after(3)])
    assert prepared("--hints", source="songs", into="songs").status == 0
    assert same_adapter(fit(resume_from="latest").adapter_path, unbroken)
