"""Descriptions inside the audio file."""

import pytest

from acestep_lora.tools.songs.audio import survey
from acestep_lora.tools.songs.prompts import SongText, song_text
from acestep_lora.tools.songs.sidecars import read_song_folder
from helpers import tone, write_audio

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
        ("a.opus", {"UNSYNCEDLYRICS": "eng||one\ntwo", "bpm": "92.00", "InitialKey": "Am"}, "A minor"),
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


def synced_frame(pieces, codec="utf-8", unit=2, content=1):
    """SYLT's content, from texts and their times."""
    number = ["latin-1", "utf-16", "utf-16-be", "utf-8"].index(codec)
    end = b"\0\0" if codec.startswith("utf-16") else b"\0"
    timed = b"".join(text.encode(codec) + end + time.to_bytes(4) for text, time in pieces)
    return bytes([number]) + b"eng" + bytes([unit, content]) + "x".encode(codec) + end + timed


LINES = [("één", 255), ("twee", 65_000)]


@pytest.mark.parametrize("codec", ["latin-1", "utf-16", "utf-16-be", "utf-8"])
@pytest.mark.parametrize("pieces", [LINES, [("é", 255), ("én", 900), ("\ntw", 65_000), ("ee", 66_000)]])
def test_synchronised_lyrics_by_line_or_by_syllable(tmp_path, capsys, codec, pieces):
    write_id3(tmp_path / "a.mp3", [(b"TBPM", b"\x0092"), (b"SYLT", synced_frame(pieces, codec))])
    (entry,) = read_song_folder(tmp_path)
    assert entry.fields["lyrics"] == "één\ntwee"
    assert entry.timed_lyrics == [(0.255, "één"), (65, "twee")]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("texts", "sung"),
    [
        (["go on", "go home\n", "come back", "stay here"], "go on\ngo home\ncome back\nstay here"),
        (["巷口的灯", "还亮着吗", "\n", "猫在数雨"], "巷口的灯\n还亮着吗\n\n猫在数雨"),
        (["the ", "ket", "tle ", "sings"], "the kettle sings"),
    ],
)
def test_most_entries_tell_synchronised_lines_from_syllables(tmp_path, texts, sung):
    pieces = [(text, 1000 * number) for number, text in enumerate(texts, 1)]
    write_id3(tmp_path / "a.mp3", [(b"SYLT", synced_frame(pieces))])
    assert described(tmp_path).lyrics == sung


def test_lyrics_and_cues_in_tags_that_are_not_read_are_named(tmp_path, capsys):
    write_tagged(tmp_path / "a.flac", {"CUESHEET": "TRACK 01 AUDIO"})
    for name, key in (("sung.mp3", b"Lyrics"), ("levelled.mp3", b"MP3GAIN_MINMAX")):
        with write_tagged(tmp_path / name, {}).open("ab") as file:
            file.write(b"\3\0\0\0\0\0\0\0" + key + b"\0one" + b"APETAGEX" + bytes(24))
    read_song_folder(tmp_path)
    err = capsys.readouterr().err
    assert "a.flac: its tag CUESHEET is not read" in err
    assert "sung.mp3: the lyrics in its APE or Lyrics3 tag are not read" in err and "levelled" not in err


def test_synchronised_lyrics_in_an_unsynchronised_tag_of_a_wav(tmp_path):
    frame = synced_frame(LINES, "utf-16")
    body = (b"SYLT" + len(frame).to_bytes(4) + b"\0\0" + frame).replace(b"\xff", b"\xff\0")
    tag = b"ID3\3\0\x80" + len(body).to_bytes(4) + body
    with write_audio(tmp_path / "a.wav").open("ab") as file:
        file.write(b"id3 " + len(tag).to_bytes(4, "little") + tag)
    assert described(tmp_path).lyrics == "één\ntwee"


def test_plain_lyrics_win_over_synchronised_ones_and_get_their_times(tmp_path):
    plain = "[Verse]\nÉén,\ntwee!"
    write_id3(tmp_path / "a.mp3", [(b"USLT", b"\3eng\0" + plain.encode()), (b"SYLT", synced_frame(LINES))])
    (entry,) = read_song_folder(tmp_path)
    assert entry.fields["lyrics"] == plain
    assert entry.timed_lyrics == [(0.255, "[Verse]"), (0.255, "Één,"), (65, "twee!")]


def test_synchronised_chords_are_no_lyrics(tmp_path):
    write_id3(tmp_path / "a.mp3", [(b"SYLT", synced_frame([("Am", 0)], content=5))])
    assert described(tmp_path) == SongText()


def test_damaged_synchronised_lyrics_are_named(tmp_path, capsys):
    write_id3(tmp_path / "a.mp3", [(b"SYLT", synced_frame(LINES)[:-3])])
    assert described(tmp_path) == SongText()
    assert "a.mp3: its tag SYLT cannot be read" in capsys.readouterr().err


def write_flac_comments(path, comments):
    """By hand, since FFmpeg writes a name only once. The block goes after the 42 bytes that start every FLAC."""
    block = bytes(4) + len(comments).to_bytes(4, "little")
    block += b"".join(len(text.encode()).to_bytes(4, "little") + text.encode() for text in comments)
    audio = write_tagged(path, {}).read_bytes()
    path.write_bytes(audio[:42] + b"\4" + len(block).to_bytes(3) + block + audio[42:])


@pytest.mark.parametrize(
    ("comments", "lyrics", "is_named"),
    [
        (["LYRICS=één;twee\ndrie", "Lyrics=one;two\nthree"], "één;twee\ndrie", True),
        (["UNSYNCEDLYRICS=one;two\nthree"], "one;two\nthree", False),
        (["LYRICS=one", "LYRICS=two; three"], "one\ntwo; three", False),
    ],
)
def test_repeated_comments_are_told_from_a_semicolon_in_the_lyrics(tmp_path, capsys, comments, lyrics, is_named):
    write_flac_comments(tmp_path / "a.flac", comments)
    assert described(tmp_path).lyrics == lyrics
    assert ("two values for lyrics; that of a later" in capsys.readouterr().err) == is_named
