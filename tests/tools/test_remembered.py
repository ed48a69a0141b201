"""What a tensor folder remembers of its sources."""

import itertools
import random
import shutil
import sys
from pathlib import Path

import pytest

from acestep_lora.tools.encoders import conditioning, hints
from acestep_lora.tools.songs import encoding
from helpers import ROOT, edit_song, snapshot, tone, write_audio
from preparing import (
    as_an_earlier_release_wrote,
    assert_same_tensors,
    captions,
    forbid_encoding_audio,
    stored,
    without_the_vae,
    write_texts,
)

pytestmark = pytest.mark.usefixtures("audio_install")


@pytest.fixture(autouse=True)
def add_song(tmp_path, monkeypatch):
    """Each has audio of its own. The folder `audio` starts with a.wav."""
    without_the_vae(monkeypatch)
    numbers = itertools.count(1)

    def add(name, description="lyrics: la", seconds=0.2):
        path = write_audio(tmp_path / name, tone(seconds, level=next(numbers) / 500))
        path.with_suffix(".txt").write_text(description)
        path.with_suffix(".json").write_text("{}" if "lyrics" in description else '{"is_instrumental": true}')

    add("audio/a.wav", "caption: calm")
    return add


@pytest.fixture
def learned(tmp_path):
    return lambda: captions(tmp_path / "tensors")


def test_a_second_command_without_flags_changes_nothing(prepared, add_song, tmp_path):
    add_song("audio/long.wav", "bpm: 90", seconds=3)
    add_song("audio/left_out.wav")
    write_texts(tmp_path, {"list.json": [{"audio_path": "a.wav", "lyrics": "listed"}, {"audio_path": "long.wav"}]})
    flags = ["--model", "xl-base", "--split", 2, "--max-duration", 2.8, "--normalize", "peak", "--caption", "live"]
    prepared("--dataset-json", tmp_path / "list.json", *flags, "--trigger", "zz", "--tag-position", "append")
    before = snapshot(tmp_path / "tensors")
    assert "calm, zz" in prepared("--dry-run").out
    out = prepared().out
    assert "--model xl-base --split 2 " in out
    assert "(3 unchanged)" in out
    assert snapshot(tmp_path / "tensors") == before


def test_each_setting_can_be_dropped(prepared, add_song, learned, tmp_path):
    add_song("audio/b.wav")
    add_song("audio/c.wav", "caption: own, loud\ntrigger: own")
    write_texts(tmp_path, {"list.json": [{"audio_path": "b.wav"}, {"audio_path": "c.wav"}]})
    prepared("--dataset-json", tmp_path / "list.json", "--caption", "live", "--trigger", "zz")
    assert learned() == {"b.wav": "zz, live", "c.wav": "zz, loud"}
    (tmp_path / "list.json").unlink()
    assert "list.json is not there; name it with --dataset-json" in prepared().err
    prepared("--dataset-json=", "--caption=", "--no-trigger")
    prepared()
    assert learned() == {"a.wav": "calm", "b.wav": "", "c.wav": "own, loud"}


@pytest.mark.parametrize(("flags", "description"), [(["--trigger", "yy"], "bpm: 90"), ([], "trigger: yy")])
def test_another_trigger_word_needs_add(prepared, add_song, learned, tmp_path, flags, description):
    prepared("--trigger", "zz")
    add_song("other/b.wav", description)
    before = snapshot(tmp_path / "tensors")
    status, _, err = prepared(*flags, source="other")
    assert status == 2
    assert "--add" in err
    assert snapshot(tmp_path / "tensors") == before
    assert prepared(*flags, "--add", source="other").status == prepared(source="other").status == prepared().status == 0
    assert learned() == {"a.wav": "zz, calm", "b.wav": "yy"}


def test_a_new_album_gets_the_folders_word_and_model_and_may_share_file_names(prepared, add_song, learned, tmp_path):
    prepared("--trigger", "zz", "--tag-position", "append", "--model", "xl-base", "--caption", "live")
    (tmp_path / "audio").rename(tmp_path / "moved")
    add_song("other/a.wav", "genre: pop")
    prepared(source="other")
    assert learned() == {"audio/a.wav": "calm, zz", "other/a.wav": "pop, zz"}
    assert {song["metadata"]["model_family"] for song in stored(tmp_path / "tensors").values()} == {"XL"}


def test_a_song_that_was_left_out_once_comes_back_as_it_was(prepared, add_song, learned, tmp_path):
    add_song("other/b.wav")
    add_song("other/c.wav")
    prepared("--trigger", "zz")
    prepared("--trigger", "yy", "--caption", "live", "--add", source="other")
    write_texts(tmp_path, {"other/b.json": "{typo"})
    assert prepared(source="other").status == 1
    assert "b.wav" not in learned()
    write_texts(tmp_path, {"other/b.json": {}})
    prepared(source="other")
    assert learned()["b.wav"] == "yy, live"


def test_albums_keep_their_settings_in_a_folder_around_them_or_in_a_copy(prepared, add_song, learned, tmp_path):
    for album in ("one", "two"):
        add_song(f"audio/{album}/{album}.wav")
        prepared("--caption", album, source=f"audio/{album}")
    prepared("--trigger", "zz")
    expected = {"a.wav": "zz, calm", "one.wav": "zz, one", "two.wav": "zz, two"}
    assert learned() == expected
    shutil.copytree(tmp_path / "audio", tmp_path / "copy")
    assert "3 songs are ready" in prepared(source="copy").out
    assert learned() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_list_holds_for_new_songs_too_and_a_linked_song_leaves_with_its_row(prepared, add_song, learned, tmp_path):
    add_song("library/b.wav")
    (tmp_path / "audio/b.wav").symlink_to(tmp_path / "library/b.wav")
    rows = [{"audio_path": name, "caption": "listed", "lyrics": "la"} for name in ("a", "b", "c")]
    write_texts(tmp_path, {"list.json": rows[:2]})
    prepared("--dataset-json", tmp_path / "list.json")
    add_song("audio/c.wav")
    add_song("audio/unlisted.wav")
    write_texts(tmp_path, {"list.json": rows[::2]})
    prepared()
    assert learned() == {"a.wav": "listed", "c.wav": "listed"}


def test_flags_belong_to_their_songs_and_not_to_the_path(prepared, add_song, learned, tmp_path):
    add_song("audio/b.wav")
    prepared("--trigger", "zz", "--caption", "live")
    add_song("audio/c.wav")
    assert "c.wav: a new song does not get the others' --caption" in prepared().err
    assert learned() == {"a.wav": "zz, calm", "b.wav": "zz, live", "c.wav": "zz"}
    shutil.rmtree(tmp_path / "audio")
    add_song("audio/b.wav")
    prepared()
    assert learned() == {"b.wav": ""}


def test_a_moved_renamed_or_tagged_song_is_not_encoded_again(prepared, tmp_path, monkeypatch):
    prepared("--trigger", "zz")
    forbid_encoding_audio(monkeypatch)
    (tmp_path / "audio").rename(tmp_path / "moved")
    for file in list(tmp_path.glob("moved/a.*")):
        file.rename(file.with_stem("b"))
    with (tmp_path / "moved/b.wav").open("ab") as file:
        file.write(b"JUNK\0\0\0\0")
    assert "(1 unchanged)" in prepared(source="moved").out
    assert captions(tmp_path / "tensors") == {"b.wav": "zz, calm"}


def test_describe_leaves_a_confirmed_instrumental_alone(cli, prepared, tmp_path):
    write_texts(tmp_path, {"audio/a.json": {"bpm": 90, "key": "Am"}})
    prepared("--instrumental")
    words = ["describe", tmp_path / "audio", "--whisper-model", "nowhere"]
    assert cli(*words, "--tensor-dir", tmp_path / "tensors").out == "a.wav: lacks nothing\n"
    assert "nowhere cannot be loaded" in cli(*words).err


def test_another_tools_songs_stay_and_give_their_word(prepared, add_song, learned, tmp_path):
    prepared()
    (path,) = tmp_path.glob("tensors/*.pt")
    edit_song(path.rename(path.with_name("theirs.pt")), metadata={"caption": "calm, zz", "filename": "a.wav"})
    write_texts(tmp_path / "tensors", {"manifest.json": {"metadata": {"custom_tag": "zz"}, "samples": ["theirs.pt"]}})
    (tmp_path / "tensors/remembered.json").unlink()
    add_song("audio/b.wav", "caption: loud")
    assert "another tool made theirs.pt" in prepared().err
    assert learned()["b.wav"] == "loud, zz"
    assert "theirs.pt" in (tmp_path / "tensors/manifest.json").read_text()


@pytest.mark.parametrize("is_the_first", [True, False])
@pytest.mark.parametrize(
    ("place", "position", "new"),
    [("copied", "prepend", "zz, loud"), ("moved", "append", "loud, zz"), ("audio", "replace", "zz")],
)
def test_an_earlier_releases_folder_keeps_its_tensors_and_settings(
    prepared, add_song, learned, tmp_path, place, is_the_first, position, new
):
    add_song("audio/inner/long.wav", "caption: long", seconds=2)
    level = ["--normalize", "peak", "--max-duration", 1]  # which those releases did not record
    prepared("--trigger", "zz", "--tag-position", position, "--model", "xl-base", "--no-hints", *level)
    as_an_earlier_release_wrote(tmp_path / "tensors", is_the_first)
    before = stored(tmp_path / "tensors")
    (shutil.copytree if place == "copied" else Path.rename)(tmp_path / "audio", tmp_path / place)
    add_song(f"{place}/b.wav", "caption: loud")
    # In the first release's files, a caption that was replaced looks like that of a song without one.
    unrecorded = ["--tag-position", position] if is_the_first and position == "replace" else []
    assert "(2 unchanged)" in prepared(*level, *unrecorded, source=place).out
    assert learned().keys() == {"a.wav", "long.wav", "b.wav"}
    assert learned()["b.wav"] == new
    for name, song in before.items():
        assert_same_tensors(stored(tmp_path / "tensors")[name], song)


def test_a_folder_of_release_0_2_keeps_its_tensors_flags_and_instrumentals(prepared, tmp_path, monkeypatch):
    """That release wrote format_1/prepared/, with the stand-in VAE and the stamps of this test, in a folder /stored."""
    for owner in (encoding, conditioning, hints):
        monkeypatch.setattr(owner, "stamp", lambda files: "model")
    shutil.copytree(ROOT / "tests/format_1/prepared", tmp_path, dirs_exist_ok=True)
    before = stored(tmp_path / "tensors")
    forbid_encoding_audio(monkeypatch)
    for _ in range(2):
        assert "(2 unchanged)" in prepared(source="songs").out
    for name, song in stored(tmp_path / "tensors").items():
        assert_same_tensors(song, before[name])
    assert captions(tmp_path / "tensors") == {"own.wav": "calm, zz", "bare.wav": "live, zz"}
    assert sorted(path.name for path in tmp_path.glob("tensors/*.json")) == ["manifest.json", "remembered.json"]


class Collection:
    """Three albums, each with its own flags, and what people do to them."""

    def __init__(self, folder, add_song, rng):
        self.folder = folder
        self.add_song = add_song
        self.rng = rng
        self.numbers = itertools.count()
        self.places = {}
        self.flags = {}
        for album in ("one", "two", "three"):
            self.places[album] = folder / album
            self.flags[album] = {"--trigger": album, "--caption": f"{album} live", "--tag-position": "prepend"}
            self.flags[album]["--normalize"] = "none"
            for _ in range(4):
                self.add(album)

    def free_name(self, album):
        names = [f"{inner}{number:02}.wav" for inner in ("", "", "", "bonus/") for number in range(6)]
        path = self.rng.choice([path for name in names if not (path := self.places[album] / name).exists()])
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def song(self, album):
        return self.rng.choice(sorted(self.places[album].rglob("*.wav")))

    def add(self, album):
        self.add_song(self.free_name(album))

    def edit_text(self, album):
        self.song(album).with_suffix(".txt").write_text(f"caption: take {next(self.numbers)}\nlyrics: la")

    def export_again(self, album):
        self.add_song(self.song(album))

    def rename(self, album, into=None):
        old, new = self.song(album), self.free_name(into or album)
        for suffix in (".wav", ".txt", ".json"):
            old.with_suffix(suffix).rename(new.with_suffix(suffix))

    def give_away(self, album):
        if len(list(self.places[album].rglob("*.wav"))) > 3:
            self.rename(album, self.rng.choice(list(self.places)))

    def remove(self, album):
        if len(list(self.places[album].rglob("*.wav"))) > 3:
            self.song(album).unlink()

    def move(self, album):
        self.places[album] = self.places[album].rename(self.folder / f"place {next(self.numbers)}")

    def trade_places(self, album):
        other = self.rng.choice([name for name in self.places if name != album])
        mine, theirs = self.places[album], self.places[other]
        self.move(album)
        self.places[other] = theirs.rename(mine)
        self.places[album] = self.places[album].rename(theirs)


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_changes_ends_as_a_fresh_prepare_would(prepared, add_song, tmp_path, seed):
    rng = random.Random(seed)
    albums = Collection(tmp_path, add_song, rng)
    changes = ["add", "edit_text", "export_again", "rename", "give_away", "remove", "move", "trade_places"]
    settings = [("--caption", "later"), ("--normalize", "peak"), ("--trigger", "yy"), ("--tag-position", "append")]

    def prepare(album, into="tensors"):
        words = [*itertools.chain(*albums.flags[album].items()), "--add", "--no-hints"]
        result = prepared(*words, source=albums.places[album], into=into)
        assert result.status == 0, result.err

    for album in albums.flags:
        prepare(album)
    for _ in range(12):
        album = rng.choice(list(albums.places))
        change = rng.choice(changes)
        getattr(albums, change)(album)
        # A song leaves when the folder in which it was last seen is prepared without it.
        if change in ("move", "trade_places", "give_away", "remove", "export_again"):
            for each in albums.places:
                prepare(each)
        elif rng.random() < 0.4:
            albums.flags[album] |= dict(rng.sample(settings, rng.randint(0, 1)))
            prepare(album)
    for album in rng.sample(list(albums.places), 3):
        prepare(album)
        prepare(album, into="fresh")

    grown, fresh = stored(tmp_path / "tensors"), stored(tmp_path / "fresh")
    assert len(grown) == sum(len(list(place.rglob("*.wav"))) for place in albums.places.values())
    assert {name: song["metadata"] for name, song in grown.items()} == {name: fresh[name]["metadata"] for name in fresh}
    for name in fresh:
        assert_same_tensors(grown[name], fresh[name])
