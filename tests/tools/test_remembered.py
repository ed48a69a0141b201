"""Adding songs to a tensor folder: the trigger word and the captions that it remembers."""

import pytest

from helpers import edit_song, snapshot
from preparing import as_an_earlier_version_wrote, captions, without_the_vae, write_songs, write_texts

pytestmark = pytest.mark.usefixtures("audio_install", "one_song")


@pytest.fixture
def one_song(tmp_path, monkeypatch):
    without_the_vae(monkeypatch)
    write_songs(tmp_path / "audio", "a.wav")
    write_texts(tmp_path / "audio", {"a.caption.txt": "calm"})


def add_song(tmp_path, description="caption: loud"):
    write_songs(tmp_path / "audio", "a.wav", "b.wav")
    write_texts(tmp_path / "audio", {"b.txt": description})


@pytest.mark.parametrize("version", ["first release", "second release", "this one"])
@pytest.mark.parametrize(
    ("position", "old", "new"),
    [("prepend", "zz, calm", "zz, loud"), ("append", "calm, zz", "loud, zz"), ("replace", "zz", "zz")],
)
def test_new_songs_get_the_folders_trigger_word(prepared, tmp_path, version, position, old, new):
    prepared("--trigger", "zz", "--tag-position", position)
    if version != "this one":
        as_an_earlier_version_wrote(tmp_path / "tensors", with_sources=version == "second release")
    add_song(tmp_path)
    out = prepared().out
    assert captions(tmp_path / "tensors") == {"a.wav": old, "b.wav": new}
    assert "Keeping the folder's trigger word 'zz'" in out
    assert "(1 unchanged)" in out


def as_the_official_app_wrote(folder):
    (path,) = folder.glob("*.pt")
    edit_song(path, metadata={"caption": "calm, zz", "filename": "a.wav"})
    path.rename(folder / "theirs.pt")
    write_texts(folder, {"manifest.json": {"metadata": {"custom_tag": "zz"}, "samples": ["theirs.pt"]}})


def test_an_official_folder_keeps_its_word_and_a_song_that_it_has_already_is_named(prepared, tmp_path):
    prepared()
    as_the_official_app_wrote(tmp_path / "tensors")
    assert "another tool made theirs.pt" in prepared().err
    add_song(tmp_path)
    prepared()
    assert captions(tmp_path / "tensors")["b.wav"] == "loud, zz"
    assert '"custom_tag": "zz"' in (tmp_path / "tensors/manifest.json").read_text()


def test_an_album_that_moved_away_is_not_dropped_without_a_warning(prepared, tmp_path):
    prepared()
    write_songs(tmp_path / "second", "x.wav", "y.wav")
    (tmp_path / "second/x.wav").unlink()
    assert "no longer trained on" not in prepared(source="second").err
    (tmp_path / "audio").rename(tmp_path / "moved")
    assert "no longer trained on" in prepared(source="second").err
    prepared(source="moved")
    assert set(captions(tmp_path / "tensors")) == {"a.wav", "y.wav"}


def test_a_dry_run_and_show_use_the_folders_trigger_word(prepared):
    prepared("--trigger", "zz")
    assert "zz, calm" in prepared("--dry-run").out
    assert "zz, calm" in prepared("--show", "a.wav").out


def test_changing_the_trigger_word_is_said_and_remembered(prepared, tmp_path):
    prepared("--trigger", "zz")
    assert "a.wav: the trigger word 'zz' becomes 'yy'" in prepared("--trigger", "yy").err
    prepared()
    assert captions(tmp_path / "tensors") == {"a.wav": "yy, calm"}


@pytest.mark.parametrize("flag", ["--no-trigger", "--trigger="])
def test_dropping_the_trigger_word_is_said_and_remembered(prepared, tmp_path, flag):
    prepared("--trigger", "zz")
    assert "a.wav: the trigger word 'zz' is dropped" in prepared(flag).err
    add_song(tmp_path)
    prepared()
    assert captions(tmp_path / "tensors") == {"a.wav": "calm", "b.wav": "loud"}


def test_a_word_that_replaced_a_songs_own_goes_on_replacing_it(prepared, tmp_path):
    add_song(tmp_path, "caption: own, loud\ntrigger: own")
    prepared("--trigger", "zz")
    before = snapshot(tmp_path / "tensors")
    assert "b.wav: the folder's trigger word 'zz' replaces its own, 'own'" in prepared().err
    assert snapshot(tmp_path / "tensors") == before
    assert "b.wav: its own trigger word 'own' stays" in prepared("--no-trigger").err
    assert captions(tmp_path / "tensors") == {"a.wav": "calm", "b.wav": "own, loud"}


def test_a_new_song_keeps_its_own_word_and_is_named(prepared, tmp_path):
    prepared("--trigger", "zz")
    add_song(tmp_path, "caption: loud\ntrigger: own")
    assert "b.wav: its own trigger word 'own' is not the folder's" in prepared().err
    prepared()
    assert captions(tmp_path / "tensors") == {"a.wav": "zz, calm", "b.wav": "own, loud"}


def test_the_word_of_another_tools_tensors_goes_to_new_songs(prepared, songs):
    for path in songs.glob("*.pt"):
        edit_song(path, metadata={"caption": "piano", "custom_tag": "zz"})
    prepared(into="songs")
    assert captions(songs)["a.wav"] == "zz, calm"


def test_no_trigger_takes_the_word_out_of_repaired_tensors(prepared, tmp_path):
    prepared("--trigger", "zz")
    prepared("--no-trigger", source="tensors", into="repaired")
    assert captions(tmp_path / "repaired") == {"a.wav": "calm"}


def test_caption_goes_only_to_songs_without_one_and_outranks_a_genre(prepared, tmp_path):
    add_song(tmp_path, "genre: pop")
    result = prepared("--caption", "live trio", "--trigger", "zz")
    assert captions(tmp_path / "tensors") == {"a.wav": "zz, calm", "b.wav": "zz, live trio"}
    assert result.err == ""


def test_a_given_caption_stays_with_its_song_when_the_songs_move(prepared, tmp_path):
    add_song(tmp_path, "bpm: 90")
    prepared("--caption", "live trio")
    (tmp_path / "audio").rename(tmp_path / "moved")
    write_songs(tmp_path / "moved", "a.wav", "b.wav", "c.wav")
    result = prepared(source="moved")
    assert captions(tmp_path / "tensors") == {"a.wav": "calm", "b.wav": "live trio", "c.wav": ""}
    assert "Keeping the earlier --caption 'live trio'" in result.out
    assert "c.wav: it has no caption" in result.err


def test_changing_a_given_caption_is_said(prepared, tmp_path):
    add_song(tmp_path, "bpm: 90")
    prepared("--caption", "live trio")
    assert "b.wav: --caption replaces the caption 'live trio'" in prepared("--caption=").err
    assert captions(tmp_path / "tensors")["b.wav"] == ""
