"""Descriptions inside the audio file."""

from dataclasses import replace

import pytest

from acestep_lora.tools.audio import container_tags, survey
from acestep_lora.tools.song_text import SongText
from helpers import tone
from preparing import ape_tag, draft_with, read_song_folder

av = pytest.importorskip("av")
CODECS = {".flac": "flac", ".opus": "libopus", ".m4a": "aac", ".mp3": "libmp3lame", ".mka": "libopus"}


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


def write_id3(path, frames, version=4, is_unsynchronised=False):
    """By hand, since FFmpeg writes no USLT frame. Every size is below 128, so it takes one byte."""
    body = b"".join(name + len(data).to_bytes(len(name)) + bytes(2 * (version > 2)) + data for name, data in frames)
    audio = write_tagged(path, {}, id3v2_version="0").read_bytes()
    path.write_bytes(b"ID3" + bytes([version, 0, 0x80 * is_unsynchronised]) + len(body).to_bytes(4) + body + audio)


def described(folder):
    (entry,) = read_song_folder(folder)
    text = entry.description.text
    return replace(text, caption="") if text.caption == text.genre else text  # the genre stands in for a caption


def test_id3(tmp_path, capsys):
    frames = [(b"USLT", "\3eng\0één\r\ntwee".encode()), (b"TBPM", b"\x0092"), (b"TKEY", b"\0Am")]
    write_id3(tmp_path / "a.mp3", [*frames, (b"TCON", b"\0(17)"), (b"TLAN", b"\0dut"), (b"TPE1", b"\0Me")])
    assert described(tmp_path) == SongText("", "één\ntwee", 92, "A minor", "", "nl", "Rock")
    assert capsys.readouterr().err == "warning: a.mp3: it has no caption; its genre stands in\n"


@pytest.mark.parametrize(
    ("name", "tags", "key"),
    [
        ("a.flac", {"LYRICS": "[00:02.00]two\n[00:01.00]one", "BPM": "92", "INITIALKEY": "8A"}, "A minor"),
        ("a.opus", {"UNSYNCEDLYRICS": "eng||one\ntwo", "bpm": "92.00", "InitialKey": "Am"}, "A minor"),
        ("a.mka", {"LYRICS": "one\ntwo", "BPM": "92"}, ""),
        ("a.m4a", {"lyrics": "one\rtwo", "tmpo": "92"}, ""),
    ],
)
def test_vorbis_comments_and_mp4(tmp_path, name, tags, key):
    write_tagged(tmp_path / name, tags | {"genre": "folk;pop"})
    assert described(tmp_path) == SongText("", "one\ntwo", 92, key, genre="folk, pop")


def test_tags_rank_between_a_draft_and_any_sidecar(tmp_path, capsys):
    write_tagged(tmp_path / "a.flac", {"LYRICS": "tagged", "BPM": "92"})
    (tmp_path / "a.draft.txt").write_text(draft_with(bpm="46", key="C"))
    (tmp_path / "a.lrc").write_text("[00:01]synced")
    assert described(tmp_path) == SongText(lyrics="synced", bpm=92, keyscale="C major")
    assert "a.flac: *.lrc overrides the lyrics of tags" in capsys.readouterr().err


def test_itunes_frames_of_three_letters_and_several_genres(tmp_path):
    write_id3(tmp_path / "a.mp3", [(b"ULT", b"\0eng\0one\rtwo"), (b"TBP", b"\x00104"), (b"TCO", b"\0Ska\0Dub")], 2)
    assert described(tmp_path) == SongText(lyrics="one\ntwo", bpm=104, genre="Ska, Dub")


def test_an_unsynchronised_tag(tmp_path):
    frame = b"\1eng" + "".encode("utf-16") + b"\0\0" + "één\ntwee".encode("utf-16")
    write_id3(tmp_path / "a.mp3", [(b"USLT", frame.replace(b"\xff", b"\xff\0"))], is_unsynchronised=True)
    assert described(tmp_path).lyrics == "één\ntwee"


@pytest.mark.parametrize(("words", "code_page"), [("Сани стоят", "cp1251"), ("下雨了", "gbk"), ("café", "cp1252")])
def test_a_tag_in_a_code_page_is_refused_until_that_is_named_or_a_file_replaces_it(tmp_path, words, code_page):
    write_id3(tmp_path / "a.mp3", [(b"USLT", b"\0eng\0" + words.encode(code_page))])
    assert "--encoding" in str(read_song_folder(tmp_path)[0].problem)
    assert read_song_folder(tmp_path, code_page=code_page)[0].description.text.lyrics == words
    (tmp_path / "a.lyrics.txt").write_text("typed")
    assert read_song_folder(tmp_path)[0].problem is None


def test_a_copy_with_other_tags_is_the_same_audio(tmp_path):
    first, second = (write_tagged(tmp_path / f"{title}.mp3", {"title": title}) for title in ("a", "a copy"))
    assert first.read_bytes() != second.read_bytes() and survey(first).fingerprint == survey(second).fingerprint


def synced_frame(*texts):
    return b"\3eng\2\1\0" + b"".join(text.encode() + b"\0" + (500 * n).to_bytes(4) for n, text in enumerate(texts, 1))


def test_plain_lyrics_win_over_synchronised_ones_and_get_their_times(tmp_path):
    synced = (b"SYLT", synced_frame("één", "twee"))
    write_id3(tmp_path / "a.mp3", [synced])
    assert read_song_folder(tmp_path)[0].description.timed_lyrics == [(0.5, "één"), (1, "twee")]
    write_id3(tmp_path / "a.mp3", [synced, (b"USLT", "\3eng\0[Verse]\nÉén,\ntwee!".encode())])
    assert read_song_folder(tmp_path)[0].description.timed_lyrics == [(0.5, "[Verse]"), (0.5, "Één,"), (1, "twee!")]


def test_lyrics_that_cannot_be_read_leave_the_song_out(tmp_path):
    write_id3(tmp_path / "a.mp3", [(b"SYLT", synced_frame("the ", "ket", "tle ", "sings"))])
    with write_tagged(tmp_path / "b.mp3", {}).open("ab") as file:
        file.write(ape_tag(b"Lyrics", b"one"))
    karaoke, ape = read_song_folder(tmp_path)
    assert "times single syllables" in str(karaoke.problem)
    assert "in an APE tag" in str(ape.problem)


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
    assert ("tags overrides the lyrics of tags" in capsys.readouterr().err) == is_named


def test_bytes_that_are_not_unicode_in_a_tag_that_ffmpeg_reads(tmp_path):
    path = write_tagged(tmp_path / "a.mka", {"title": "caf?", "LYRICS": "un caf? noir", "BPM": "92"})
    path.write_bytes(path.read_bytes().replace(b"caf?", b"caf\xe9"))
    assert container_tags(path)["title"] == "caf\N{REPLACEMENT CHARACTER}"
    assert "its lyrics tag is not Unicode" in str(read_song_folder(tmp_path)[0].problem)
    (tmp_path / "a.lyrics.txt").write_text("typed")
    assert described(tmp_path) == SongText(lyrics="typed", bpm=92)
