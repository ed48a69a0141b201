import os
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import write_audio

pytest.importorskip("av")

from acestep_lora.tools.describe import music
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.songs import draft_file
from benchmarks import describe as made_up
from preparing import draft_with, read_song_folder

VERSE = ["The river runs beside the old stone wall.", "I walk alone and watch the morning light."]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def save(path, audio):
    write_audio(path, audio[None], music.RATE)


@pytest.fixture
def album(tmp_path, rng):
    save(tmp_path / "album/a.1.wav", made_up.play(made_up.Piece(104, 2, "major"), 10, rng))
    return tmp_path / "album"


def values_in(path):
    return [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(
    ("piece", "key"),
    [(made_up.Piece(92, 9, "minor", cents=-32), "A minor"), (made_up.Piece(128, 3, "major", "khkhkhkh"), "Eb major")],
)
def test_a_made_up_piece_gets_its_tempo_and_key(piece, key):
    audio = made_up.play(piece, 16, np.random.default_rng(4))  # this seed draws chords that dwell on the tonic
    assert (music.tempo_of(audio), music.key_of(audio)) == (piece.bpm, key)
    assert music.tempo_of(audio[: 5 * music.RATE]) is None and music.key_of(0 * audio) is None


@pytest.mark.parametrize("make", made_up.WITHOUT_TEMPO)
def test_no_steady_beat_gives_no_tempo(rng, make):
    assert music.tempo_of(make(45 if make is made_up.changing_tempo else 20, rng)) is None


@pytest.mark.parametrize("make", made_up.WITHOUT_KEY)
def test_no_clear_key_gives_none(rng, make):
    assert music.key_of(make(15, rng)) is None


def test_only_what_is_lacking_and_clear_is_drafted(cli, album, rng):
    shutil.copy(album / "a.1.wav", album / "given.wav")
    (album / "given.txt").write_text("caption: mine\ntempo: 52")
    save(album / "noise.wav", made_up.noise(10, rng))
    (album / "broken.mp3").write_text("no audio")
    status, out, err = cli("describe", album)
    assert status == 2 and "broken.mp3 could not be described" in err
    assert "noise.wav: no clear bpm, no clear key" in out and "These are drafts" in out
    assert {path.name: values_in(path) for path in album.glob("*.draft.txt")} == {
        "a.1.draft.txt": ["bpm: 104", "key: D major"],
        "given.draft.txt": ["key: D major"],
    }
    assert (album / "a.1.draft.txt").read_text().startswith("# This is a draft")
    assert (album / "given.txt").read_text() == "caption: mine\ntempo: 52"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("bpm: 104", "bpm: 52"),
        lambda text: text.replace("key: D major\n", ""),
        lambda text: "caption: all mine",
        lambda text: "",
    ],
)
def test_an_edited_draft_stays(cli, album, edit):
    path = album / "a.1.draft.TXT"
    path.write_text(edit(draft_with(bpm="104", key="D major")), "utf-16", newline="\r\n")
    before = path.read_bytes()
    assert cli("describe", album).status == 0 and path.read_bytes() == before
    assert len(os.listdir(album)) == 2


def test_a_draft_grows_around_an_edit_made_meanwhile(cli, album, monkeypatch):
    def edit_while_listening(audio):
        (album / "a.1.draft.txt").write_text(draft_file.HEADER + "BPM : 52\nLyrics:\nmy ówn words", encoding="utf-8")
        return 104

    monkeypatch.setattr(music, "tempo_of", edit_while_listening)
    assert cli("describe", album).status == 0
    assert values_in(album / "a.1.draft.txt") == ["BPM : 52", "key: D major", "Lyrics:", "my ówn words"]


def test_wrong_input_is_named(cli, album, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "is not a folder" in cli("describe", album / "a.1.wav").err
    assert "holds no songs" in cli("describe", tmp_path / "empty").err
    status, _, err = cli("describe", album, "--whisper-model", tmp_path / "empty")
    assert status == 2 and "empty cannot be loaded" in err and not list(album.glob("*.txt"))


@pytest.mark.parametrize("text", ["lyrics: [Instrumental]", "is_instrumental: true", "language: en\nlyrics: la la"])
def test_whisper_is_not_loaded_for_songs_that_need_none(cli, album, text):
    (album / "a.1.txt").write_text(f"caption: mine\nbpm: 90\nkey: Am\n{text}")
    status, out, _ = cli("describe", album, "--whisper-model", "nowhere")
    assert status == 0 and out == "a.1.wav: lacks nothing\n"


@pytest.mark.parametrize("stage", ["loading", "listening"])
def test_whisper_out_of_memory_gives_the_remedy(cli, album, monkeypatch, stage):
    from acestep_lora.tools.describe import lyrics

    def run_out(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    (album / "a.1.txt").write_text("bpm: 90\nkey: Am")
    if stage == "loading":
        monkeypatch.setattr(lyrics.WhisperProcessor, "from_pretrained", run_out)
    else:
        monkeypatch.setattr(lyrics, "Whisper", lambda *arguments: SimpleNamespace(hear=run_out))
    status, _, err = cli("describe", album, "--lyrics")
    assert status == 1
    assert "out of memory" in err and "--device cpu" in err


@pytest.mark.parametrize("given", ["", "lyrics: la la"], ids=["no lyrics", "no language"])
def test_where_whisper_is_unsure_it_drafts_nothing_and_listens_only_once(cli, album, monkeypatch, given):
    from acestep_lora.tools.describe import lyrics

    (album / "a.1.txt").write_text(f"caption: mine\nbpm: 90\nkey: Am\n{given}")
    monkeypatch.setattr(lyrics, "Whisper", lambda *arguments: SimpleNamespace(hear=lambda *arguments: lyrics.Heard()))
    assert cli("describe", album, "--lyrics").status == 0
    assert values_in(album / "a.1.draft.txt") == []
    monkeypatch.delattr(lyrics, "Whisper")
    assert cli("describe", album, "--lyrics").status == 0


def test_words_are_drafted_after_a_long_intro_and_none_over_music(cli, album, rng, tmp_path):
    whisper = os.environ.get("ACESTEP_WHISPER_DIR")
    if not (whisper and shutil.which("espeak-ng")):
        pytest.skip("needs espeak-ng, and ACESTEP_WHISPER_DIR naming a folder with openai/whisper-tiny")
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", tmp_path / "voice.wav", " ".join(VERSE)], check=True)
    voice = music.read_mono(tmp_path / "voice.wav")
    song = 0.1 * made_up.play(made_up.Piece(104, 2, "major"), 40, rng)
    song[31 * music.RATE :][: len(voice)] += voice
    save(album / "sung.wav", song)
    (album / "sung.draft.txt").write_text(draft_with(bpm="52", key="B minor"))
    status, out, _ = cli("describe", album, "--lyrics", "--whisper-model", whisper, "--device", "cpu")
    assert status == 0 and "a.1.wav: no clear language, no clear lyrics" in out
    assert values_in(album / "a.1.draft.txt") == ["bpm: 104", "key: D major"]
    lines = values_in(album / "sung.draft.txt")
    assert lines[:4] == ["bpm: 52", "key: B minor", "language: en", "lyrics:"]
    assert "[00:29" <= lines[4] <= "[00:32"
    heard = " ".join(line.partition("] ")[2] for line in lines[4:]).lower().split()
    spoken = " ".join(VERSE).lower().split()
    assert sum(word in heard for word in spoken) >= len(spoken) - 3 and len(heard) <= len(spoken) + 3


def test_prepare_reads_a_draft_below_what_a_person_gave(cli, album):
    cli("describe", album)
    path = album / "a.1.draft.txt"
    path.write_text(
        draft_file.extended(
            draft_file.extended(path.read_text(), "language", "de"), "lyrics", "Key: to my heart\nla la"
        )
    )
    (album / "a.1.txt").write_text("caption: mine\nbpm: 52")
    (entry,) = read_song_folder(album)
    expected = SongText(caption="mine", lyrics="Key: to my heart\nla la", bpm=52, keyscale="D major", language="de")
    assert entry.description.text == expected


def test_a_draft_has_times_and_a_long_pause_begins_a_stanza():
    from acestep_lora.tools.describe.lyrics import Heard, Segment

    heard = Heard("en", [Segment(5, 8, "one"), Segment(9.5, 12, "two"), Segment(59.999, 63, "three")])
    assert heard.as_lrc() == "[00:05.00] one\n[00:09.50] two\n\n[01:00.00] three"


@pytest.mark.parametrize(("ending", "goes_on_from"), [([], None), ([26], 26), ([27, "c"], 27)])
def test_whisper_goes_on_from_the_line_that_it_did_not_finish(ending, goes_on_from):
    from acestep_lora.tools.describe.lyrics import Whisper

    whisper = Whisper.__new__(Whisper)
    whisper.first_time_token = 1000
    whisper.tokenizer = SimpleNamespace(eos_token_id=500, decode=lambda tokens: "".join(map(chr, tokens)))
    tokens = [ord(one) if isinstance(one, str) else 1000 + 50 * one for one in [17, "a", 21, 22, "b", 26, *ending]]
    assert whisper.timed_lines([501, *tokens, 500]) == ([(17, 21, "a"), (22, 26, "b")], goes_on_from)


def test_a_folder_that_takes_no_drafts_is_refused_before_any_model(cli, album, monkeypatch):
    def refuse(dir):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    status, _, err = cli("describe", album, "--whisper-model", "nowhere")
    assert status == 2
    assert "no draft can be written in" in err
