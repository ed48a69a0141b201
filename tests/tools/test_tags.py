"""Descriptions inside the audio file."""

import pytest

from acestep_lora.tools.songs.audio import survey
from acestep_lora.tools.songs.prompts import SongText, song_text
from acestep_lora.tools.songs.sidecars import read_song_folder
from helpers import tone

av = pytest.importorskip("av")
CODECS = {".flac": "flac", ".opus": "libopus", ".m4a": "aac", ".mp3": "libmp3lame"}


def write_tagged(path, tags, **options):
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update(tags)
        stream = container.add_stream(CODECS[path.suffix], rate=48000)
        if path.suffix == ".m4a":
            stream.metadata["language"] = "eng"  # as many encoders do, whatever is sung
        frame = av.AudioFrame.from_ndarray(tone(0.2), format="fltp", layout="stereo")
        frame.sample_rate = 48000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_id3(path, frames):
    """By hand, since FFmpeg writes no USLT frame. Every size is below 128, so it takes one byte."""
    body = b"".join(name + len(data).to_bytes(4) + b"\0\0" + data for name, data in frames)
    audio = write_tagged(path, {}, id3v2_version="0").read_bytes()
    path.write_bytes(b"ID3\4\0\0" + len(body).to_bytes(4) + body + audio)


def described(folder):
    (entry,) = read_song_folder(folder)
    return song_text(entry.fields)[0]


def test_id3(tmp_path, capsys):
    frames = [(b"USLT", "\3eng\0één\r\ntwee".encode()), (b"TBPM", b"\x0092"), (b"TKEY", b"\0Am")]
    write_id3(tmp_path / "a.mp3", [*frames, (b"TCON", b"\0(17)"), (b"TLAN", b"\0dut"), (b"TPE1", b"\0Me")])
    assert described(tmp_path) == SongText("", "één\ntwee", 92, "A minor", "", "nl", "Rock")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "tags", "key"),
    [
        ("a.flac", {"LYRICS": "[00:02.00]two\n[00:01.00]one", "BPM": "92", "INITIALKEY": "8A"}, "A minor"),
        ("a.opus", {"UNSYNCEDLYRICS": "one\ntwo", "bpm": "92.00", "InitialKey": "Am"}, "A minor"),
        ("a.m4a", {"lyrics": "one\rtwo", "tmpo": "92"}, ""),
    ],
)
def test_vorbis_comments_and_mp4(tmp_path, name, tags, key):
    write_tagged(tmp_path / name, tags | {"genre": "folk;pop"})
    assert described(tmp_path) == SongText("", "one\ntwo", 92, key, genre="folk, pop")


def test_tags_rank_between_a_draft_and_any_sidecar(tmp_path, capsys):
    write_tagged(tmp_path / "a.flac", {"LYRICS": "tagged", "BPM": "92"})
    (tmp_path / "a.draft.txt").write_text("bpm: 46\nkey: C")
    (tmp_path / "a.lrc").write_text("[00:01]synced")
    assert described(tmp_path) == SongText(lyrics="synced", bpm=92, keyscale="C major")
    assert "a.flac: *.lrc overrides the lyrics of tags" in capsys.readouterr().err


def test_tags_that_cannot_be_used_are_named(tmp_path, capsys):
    frames = [(b"USLT", b"\3engtranslation\0one"), (b"USLT", b"\3deu\0eins"), (b"TCON", b"\3caf\xe9")]
    write_id3(tmp_path / "a.mp3", frames)
    assert described(tmp_path) == SongText(lyrics="eins")
    err = capsys.readouterr().err
    assert "that of lyrics-translation-eng is left out" in err and "its tag genre is not Unicode" in err


def test_a_copy_with_other_tags_is_the_same_audio(tmp_path):
    first, second = (write_tagged(tmp_path / f"{title}.mp3", {"title": title}) for title in ("a", "a copy"))
    assert first.read_bytes() != second.read_bytes() and survey(first).fingerprint == survey(second).fingerprint
