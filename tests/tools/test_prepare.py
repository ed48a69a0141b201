"""The `prepare` command, and `inspect` on what it writes."""

import errno
import hashlib
import json
import re
import shutil
import sys
import wave
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from acestep_lora.data import UNFINISHED_PREPARE
from acestep_lora.tools.audio import read_audio, survey
from acestep_lora.tools.encoders import conditioning, hints, vae
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.encoder import context_for
from acestep_lora.tools.models import find_model
from acestep_lora.tools.readers import being_read
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.songs import encoding, planning, prepare, writing
from helpers import edit_song, snapshot, tone, write_audio
from preparing import (
    as_an_earlier_release_wrote,
    assert_same_tensors,
    captions,
    cells,
    draft_with,
    forbid_encoding_audio,
    stored,
    without_the_vae,
    write_songs,
    write_texts,
)

pytestmark = pytest.mark.usefixtures("audio_install")
CPU = torch.device("cpu")


@pytest.fixture
def quickly(prepared, monkeypatch):
    without_the_vae(monkeypatch)
    return prepared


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
    monkeypatch.setattr(encoding, "encode", lambda *arguments: encoded.append(1) or vae.encode(*arguments))
    for number, name in enumerate(("a.wav", "sub/a.wav", "b.wav")):
        write_audio(audio / name, tone(0.2, level=0.1 * (number + 1)))
    prepared("--instrumental")
    first = snapshot(tmp_path / "tensors")
    assert "(3 unchanged)" in prepared().out and snapshot(tmp_path / "tensors") == first and len(encoded) == 3
    (audio / "a.caption.txt").write_text("new")
    assert "(2 unchanged)" in prepared().out and len(encoded) == 3
    assert sum(name.endswith(".pt") for name, _ in snapshot(tmp_path / "tensors").items() - first.items()) == 1
    (audio / "b.wav").rename(audio / "c.wav")
    assert "(3 unchanged)" in prepared().out
    assert set(stored(tmp_path / "tensors")) == {"audio/a.wav", "sub/a.wav", "c.wav"}
    write_audio(audio / "c.wav", tone(0.3))
    assert "(2 unchanged)" in prepared("--instrumental").out and len(encoded) == 4
    assert "(0 unchanged)" in prepared("--model", "xl-base").out and len(encoded) == 4
    assert prepared("--normalize", "peak").status == 0 and len(encoded) == 7


def test_one_model_is_loaded_at_a_time_and_none_stays(prepared, tmp_path, monkeypatch):
    write_songs(tmp_path / "audio", "a.wav")
    loaded, fill = [], vae.fill

    def fill_alone(module, source, prefix, *arguments):
        assert prefix == "detokenizer." or not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(module))
        return fill(module, source, prefix, *arguments)

    for owner in (vae, conditioning, hints):
        monkeypatch.setattr(owner, "fill", fill_alone)
    assert prepared("--instrumental").status == 0
    assert [module() for module in loaded] == [None] * 5


@pytest.mark.parametrize("step", ["stage_latents", "stage_hints", "stage_text", "write_song"])
def test_a_stopped_command_goes_on_with_its_settings_and_redoes_no_song(quickly, tmp_path, monkeypatch, step):
    write_songs(tmp_path / "audio", "a.wav", "b.wav")
    quickly("--instrumental", "--trigger", "zz", into="whole")
    work = getattr(encoding.Encoder, step)
    names = []

    def stop_once(*arguments):
        names.append(arguments[-1].song.name)
        return 1 / 0 if len(names) == 2 else work(*arguments)

    monkeypatch.setattr(encoding.Encoder, step, stop_once)
    with pytest.raises(ZeroDivisionError):
        quickly("--instrumental", "--trigger", "zz")
    assert quickly().status == 0
    assert names == ["a.wav", "b.wav", "b.wav"]
    for name, song in stored(tmp_path / "whole").items():
        assert_same_tensors(stored(tmp_path / "tensors")[name], song)


def test_songs_that_may_be_sung_stop_the_command_before_any_model(quickly, tmp_path, monkeypatch):
    write_songs(tmp_path / "audio", *(f"{name}.wav" for name in "abcdefg"))
    texts = {
        "b.draft.txt": draft_with(bpm="90", caption="drafted"),
        "c.json": {"caption": "calm", "is_instrumental": False},
        "d.draft.txt": "# Drafted so far: lyrics\nlyrics:\n[Instrumental]",  # as the release wrote when it was unsure
        "e.caption.txt": "calm",
        "f.draft.txt": draft_with(lyrics="la la"),
        "l.csv": "file,bpm\ng,90",
    }
    write_texts(tmp_path / "audio", texts)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "find_model", lambda *arguments: pytest.fail("a model was looked for"))
        refusals = [quickly("--caption", "folk"), quickly("--dry-run")]
    for status, _, err in refusals:
        assert status == 2
        assert re.search(
            "for a.wav, b.wav, c.wav, d.wav, e.wav, g.wav.\n.*describe .* --lyrics.* prepare .* --instrumental",
            err.replace("'", ""),
            re.S,
        )
    assert not (tmp_path / "tensors").exists()

    assert quickly("--instrumental").status == quickly().status == 0
    assert [name for name, song in stored(tmp_path / "tensors").items() if song["metadata"]["lyrics"] == "la la"] == [
        "f.wav"
    ]
    write_audio(tmp_path / "audio/new.wav", tone(0.3))
    assert "no lyrics were found for new.wav." in quickly().err


def test_text_that_is_not_unicode_stops_the_command_and_the_encoding_is_remembered(quickly, tmp_path):
    write_songs(tmp_path / "audio", "a.wav")
    (tmp_path / "audio/a.caption.txt").write_text("тихая песня", encoding="cp1251")
    status, _, err = quickly()
    assert status == 2
    assert "--encoding" in err
    assert not (tmp_path / "tensors").exists()
    assert quickly("--encoding", "cp1251", "--instrumental").status == quickly().status == 0
    assert captions(tmp_path / "tensors") == {"a.wav": "тихая песня"}


@pytest.mark.parametrize(
    ("files", "flags", "caption"),
    [
        ({}, [], "drafted"),
        ({"a.json": {"genre": "pop"}}, [], "drafted"),
        ({}, ["--caption", "given"], "given"),
        ({"a.txt": "my own words"}, ["--caption", "given"], "my own words"),
        ({"a.json": {"description": "mine"}}, [], "mine"),
        ({"a.caption.txt": "mine"}, [], "mine"),
    ],
)
def test_a_drafted_caption_ranks_between_the_users_words_and_a_genre(quickly, tmp_path, files, flags, caption):
    write_songs(tmp_path / "audio", "a.wav")
    write_texts(tmp_path / "audio", {"a.draft.txt": draft_with(caption="drafted")} | files)
    assert f"  caption: {caption}\n" in quickly("--dry-run", *flags).out


@pytest.mark.parametrize("flags", [["--caption", "caf\udce9"], ["--max-duration", "1e308"], ["--split", 9999]])
def test_a_wrong_flag_is_named(prepared, tmp_path, flags):
    write_songs(tmp_path / "audio", "a.wav")
    status, _, err = prepared(*flags)
    assert status == 2
    assert flags[0] in err


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_loop_of_links_is_an_error(quickly, tmp_path):
    write_songs(tmp_path / "audio", "a.wav")
    for name in ("loop", "audio/b.wav"):
        (tmp_path / name).symlink_to(tmp_path / name)
    assert quickly(source="loop").status == quickly(into="loop/tensors").status == 2
    assert "b.wav: it cannot be" in quickly("--instrumental").err
    assert list(stored(tmp_path / "tensors")) == ["a.wav"]


def test_a_full_disk_is_an_error(quickly, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_no_song(path, content):
        if ".pt" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    write_songs(tmp_path / "audio", "a.wav")
    monkeypatch.setattr(Path, "write_bytes", write_no_song)
    status, _, err = quickly("--instrumental")
    assert status == 1
    assert "No space left" in err


def test_bad_songs_are_named_and_the_rest_go_on(prepared, songs, tmp_path):
    audio = tmp_path / "audio"
    write_audio(audio / "silent.wav", tone(0.2, level=0))
    write_audio(audio / "nan.wav", tone(0.2, level=np.nan))
    write_audio(audio / "blip.wav", tone(0.01))
    write_audio(audio / "wordy.wav", tone(0.2))
    (audio / "wordy.txt").write_text("caption: " + "very long " * 99 + "\nlyrics: " + "la " * 999)
    (audio / "text.mp3").write_text("no audio")
    (audio / "empty.flac").touch()
    status, _, err = prepared("--trigger", "zz", "--tag-position", "append", "--instrumental", into="songs")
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


def test_repairing_replaces_the_trigger_word(prepared, songs, tmp_path):
    edit_song(songs / "song_0001.pt", metadata={"caption": "old, calm", "custom_tag": "old"})
    edit_song(songs / "song_0002.pt", metadata={"caption": "old", "custom_tag": "old", "repeat": 3, "filename": "b"})
    result = prepared("--trigger", "new", source="songs")
    assert "caption: new, calm\n" in result.out and "replaces the trigger word 'old'" in result.err
    assert {"caption": "new", "repeat": 3}.items() < stored(tmp_path / "tensors")["b"]["metadata"].items()


def test_inspect_tensors(cli, songs):
    (songs / "bad.pt").write_text("no")
    edit_song(songs / "song_0001.pt", metadata={"caption": "", "preprocess_mode": "lokr"})
    facts = json.loads(cli("inspect", songs, "--json").out)
    first = facts["songs"][0]
    assert (first["seconds"], first["condition_rows"], first["padded_rows"]) == (1.2, 12, 757)
    assert facts["song_count"] == 5 and facts["problems"][0].startswith("bad.pt") and len(facts["warnings"]) == 2
    shown = cli("inspect", songs).out
    assert ["song_0000.pt", "0:01", "-", "-", "-", "stored", "stored"] in cells(shown)
    assert "caption: demo style, warm piano" in shown
    assert ["song_0000.pt", "30", "0", "12", "757"] in cells(shown) and "run `prepare` again" in shown
    assert cli("inspect", songs / "nothing").status == 2


def write_folder_of_the_first_release(folder):
    """From integers alone, so that its bytes are the same on every machine."""
    for number, name in enumerate(("keyed.wav", "album/plain.wav", "listed.wav"), 1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with wave.open(str(folder / name), "wb") as file:
            file.setparams((min(number, 2), 2, 48000, 0, "NONE", ""))
            file.writeframes((np.arange(19200) * 37 * number % 9001 - 4500).astype("<i2").tobytes())
    texts = {
        "keyed.txt": "caption: old, café\n  jazz\ngenre: bop\nkey: Am\nsig: 3/4\n"
        "trigger: old\nlyrics:\n[Verse]\n la  la",
        "album/plain.txt": "Him: hello\r\n\r\n3:00 in the morning\r\n",
        "album/plain.caption.txt": "calm",
        "listed.json": {"language": "pt-BR", "genre": "fado"},
        "songs.csv": "file;bpm\nlisted.wav;119,6",
    }
    write_texts(folder, texts)


# Written by commit 9301b96 with `stamp` replaced as below: each file's audio key and text key, and the start of the
# digest of its decoded samples. The tensors follow from these, but their own last bits differ between processors.
FIRST_RELEASE = {
    "keyed-a27e0157.pt": ["970a027acb083c1b811c5b43c4328ced", "ff4bfddd7ddd444791ad379f67ee607a", "fc295b3363bed1c1"],
    "listed-d5818a95.pt": ["07f213a9a6d93d6b43d15538f899504d", "eb3f45fda867c074c562ffe59b37dcd8", "f8f729a733af93e5"],
    "plain-605ced6f.pt": ["8eba41cd582ec8df175dca540d0401a0", "00782d6fe7fb76379557f1884e3d3ea3", "a128a44c3cbbdd9c"],
}


def test_a_folder_of_the_first_release_is_not_encoded_again(quickly, tmp_path, monkeypatch):
    for owner in (encoding, conditioning):
        monkeypatch.setattr(owner, "stamp", lambda files: "model")
    write_folder_of_the_first_release(tmp_path / "audio")
    assert quickly("--trigger", "zz", "--normalize", "peak", "--instrumental").status == 0
    as_an_earlier_release_wrote(tmp_path / "tensors", is_the_first=True)
    for name, (audio_key, text_key, samples_digest) in FIRST_RELEASE.items():
        song = torch.load(tmp_path / "tensors" / name)
        made = song["metadata"]["prepared"]
        assert hashlib.sha256(read_audio(Path(made["file"])).contiguous().numpy()).hexdigest()[:16] == samples_digest
        made |= {"audio": audio_key, "text": text_key}
        torch.save(song, tmp_path / "tensors" / name)
    forbid_encoding_audio(monkeypatch)
    assert "(3 unchanged)" in quickly("--normalize", "peak").out
    assert "(3 unchanged)" in quickly().out


def test_a_new_genre_encodes_nothing_but_surround_is_encoded_again(quickly, tmp_path, monkeypatch):
    write_audio(tmp_path / "audio/stereo.wav", tone(0.2))
    write_audio(tmp_path / "audio/surround.wav", tone(0.2, hertz=[440] * 6))
    write_texts(tmp_path / "audio", {"stereo.caption.txt": "calm"})
    with monkeypatch.context() as patch:  # the first release left the channels out of its keys
        patch.setattr(planning, "survey", lambda path: survey(path)._replace(channels=2))
        quickly("--instrumental")
    as_an_earlier_release_wrote(tmp_path / "tensors")
    write_texts(tmp_path / "audio", {"stereo.json": {"genre": "folk"}})
    out = quickly().out
    assert "Audio 1 of 1: surround.wav" in out and "(1 unchanged)" in out


def test_other_tools_forms_reach_the_tensors_and_inspect(quickly, cli, tmp_path):
    write_songs(tmp_path / "audio", "a.wav", "b.wav")
    texts = {
        "a.txt": "caption: brushes\ncustom_tag: kvx\nrepeat: 2\nlyrics:\n[Verse]\none\n\ntwo",
        "a.draft.txt": draft_with(bpm="92", key="F major", language="en"),
        "b_prompt.txt": "drone, female vocals",
        "b_lyrics.txt": "[instrumental]",
    }
    write_texts(tmp_path / "audio", texts)
    result = quickly()
    songs = {name: song["metadata"] for name, song in stored(tmp_path / "tensors").items()}
    assert {"repeat": 2, "custom_tag": "kvx", "caption": "kvx, brushes"}.items() < songs["a.wav"].items()
    assert songs["b.wav"]["is_instrumental"] and "repeat" not in songs["b.wav"]
    assert result.err.count("--song-repeats") == 1
    for output in (result.out + result.err, cli("inspect", tmp_path / "tensors").out):
        assert ["a.wav", "0:00", "92", "F major", "en", "*.txt", "*.txt"] in cells(output)
        assert "  caption: kvx, brushes\n  lyrics: one / two (2 lines)\n" in output
        assert "b.wav: its caption says 'vocals', but it has no lyrics" in output

    write_texts(tmp_path / "audio", {"a.txt": texts["a.txt"].replace("2", "3")})
    assert "Audio" not in quickly().out and stored(tmp_path / "tensors")["a.wav"]["metadata"]["repeat"] == 3


def test_a_dry_run_needs_no_model_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "find_model", lambda *arguments: pytest.fail("a model was looked for"))
    write_audio(tmp_path / "a.flac", tone(2.1))
    shutil.copy(tmp_path / "a.flac", tmp_path / "copy.flac")
    write_texts(tmp_path, {"a.json": {"caption": "calm", "bpm": 80, "lyrics": "la"}, "empty.mp3": ""})
    before = snapshot(tmp_path)
    status, out, err = cli(
        "prepare", tmp_path, "--dry-run", "--instrumental", "--trigger=zz", "--tensor-dir", tmp_path / "tensors"
    )
    assert ["a.flac", "0:02", "80", "-", "-", "*.json", "*.json"] in cells(out)
    assert ["copy.flac", "0:02", "-", "-", "-", "-", "--instrumental"] in cells(out)
    assert "caption: zz, calm" in out
    assert "copy.flac: it has no caption" in err and "a.flac, copy.flac are the same audio" in err
    assert status == 1 and "empty.mp3: it cannot be decoded as audio (the file is empty)" in err
    assert snapshot(tmp_path) == before and not (tmp_path / "tensors").exists()
    assert "--tensor-dir is required" in cli("prepare", tmp_path).err


def test_a_language_that_the_model_lacks_is_kept_and_named_once(cli, tmp_path):
    write_songs(tmp_path, "a.wav", "b.wav")
    write_texts(tmp_path, {"l.csv": "file,caption,language\na,calm,af\nb,loud,af"})
    _, out, err = cli("prepare", tmp_path, "--dry-run")
    assert ["a.wav", "0:00", "-", "-", "af", "l.csv", "-"] in cells(out)
    assert "a.wav, b.wav: language 'af' is used as it is" in err
    assert err.count("'af'") == 1


def test_the_genre_as_the_caption(cli, tmp_path):
    write_songs(tmp_path, *(f"{name}.wav" for name in "abcd"))
    samples = [{"audio_path": f"./{name}.wav", "caption": "an organ", "genre": "drone"} for name in "abcd"]
    samples[0]["prompt_override"] = "genre"
    samples[1]["prompt_override"] = "caption"

    def chosen(ratio, *flags):
        write_texts(
            tmp_path, {"set.json": {"metadata": {"custom_tag": "kvx", "genre_ratio": ratio}, "samples": samples}}
        )
        out = cli("prepare", tmp_path, "--dry-run", "--dataset-json", tmp_path / "set.json", *flags).out
        return re.findall("(?m)^  caption: (.*)", out)

    genre = "kvx, drone"
    caption = "kvx, an organ"
    assert chosen(0) == chosen(50, "--genre-ratio", 0) == [genre, caption, caption, caption]
    assert chosen(25).count(genre) == 2
    assert chosen(100) == [genre, caption, genre, genre]


def test_the_same_audio_in_another_file_is_flagged(quickly, cli, tmp_path):
    write_songs(tmp_path / "audio", "a.wav", "other.wav")
    (tmp_path / "audio/b.wav").write_bytes((tmp_path / "audio/a.wav").read_bytes() + b"JUNK\0\0\0\0")
    for output in (
        quickly("--dry-run", "--instrumental").err,
        quickly("--instrumental").err,
        cli("inspect", tmp_path / "tensors").out,
    ):
        assert "a.wav, b.wav are the same audio" in output and output.count("same audio") == 1


def test_a_folder_in_training_is_refused(quickly, tmp_path, monkeypatch):
    write_songs(tmp_path / "audio", "a.wav")
    quickly("--instrumental")
    before = snapshot(tmp_path / "tensors")
    with being_read(tmp_path / "tensors"):
        results = [quickly("--trigger", "zz")]
        monkeypatch.setattr(prepare, "refuse_if_in_use", lambda folder: None)  # as if the run had started later
        results.append(quickly("--trigger", "zz"))
    assert all(result.status == 2 and "a run is training on" in result.err for result in results)
    assert snapshot(tmp_path / "tensors") == before and not (tmp_path / "tensors" / UNFINISHED_PREPARE).exists()


def test_a_folder_is_marked_until_prepare_has_finished(quickly, cli, tmp_path, monkeypatch):
    write_songs(tmp_path / "audio", "a.wav")
    quickly("--instrumental")
    mark = tmp_path / "tensors" / UNFINISHED_PREPARE
    assert not mark.exists()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(encoding, "encode", lambda *arguments: 1 / 0)
        quickly("--normalize", "peak")
    assert mark.is_dir() and "`prepare` has not finished" in cli("inspect", tmp_path / "tensors").out
    assert "has not finished" in quickly(source="tensors", into="repaired").err
    assert "(1 unchanged)" in quickly("--normalize", "none").out and not mark.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
def test_a_line_break_in_a_name_stays_on_its_line(quickly, cli, tmp_path):
    write_songs(tmp_path / "audio", "a\nforged.wav")
    texts = {"a\nforged.txt": "bpm: fast\nartist: me", "b\nforged.mp3": "", "c\nforged.txt": "", "d\nforged.csv": ""}
    write_texts(tmp_path / "audio", texts)
    result = quickly("--instrumental")
    output = result.out + result.err + cli("inspect", tmp_path / "tensors").out
    assert "\nforged" not in output and all(f"{name}\\nforged" in output for name in "abcd")


def test_show_prints_the_very_prompts_that_are_encoded(quickly, tmp_path, monkeypatch):
    write_audio(tmp_path / "audio/album/a.mp3", tone(1.99))  # with its padding, the file is over two seconds long
    write_songs(tmp_path / "audio", "other.wav")
    write_texts(tmp_path / "audio", {"album/a.lyrics.txt": "[Verse]\none\n\ntwo"})
    flags = ["--trigger", "zz", "--caption", "calm", "--instrumental", "--no-hints"]
    with monkeypatch.context() as patch:
        patch.setattr(writing, "find_model", lambda *arguments: pytest.fail("a model was looked for"))
        shown = quickly("--show", "A", *flags)
    assert shown.status == 0
    assert "other.wav" not in shown.out
    assert not (tmp_path / "tensors").exists()

    encoded = []
    text_states = Conditioner.text_states

    def recorded(self, qwen, text, seconds):
        encoded.append([text.caption_prompt(seconds), text.lyric_prompt()])
        return text_states(self, qwen, text, seconds)

    monkeypatch.setattr(Conditioner, "text_states", recorded)
    quickly(*flags)
    caption, lyrics = next(prompts for prompts in encoded if "one" in prompts[1])
    assert "zz, calm" in caption
    assert caption in shown.out
    assert lyrics in shown.out


def test_show_lists_the_songs_when_none_has_that_name(cli, tmp_path):
    write_songs(tmp_path, "a.wav", "b.wav")
    status, _, err = cli("prepare", tmp_path, "--show", "c")
    assert status == 2
    assert "there is no song 'c'; name one of a.wav, b.wav" in err
