"""The table of songs, and what it flags."""

import pytest

from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.songs.overview import Learned, columns_wide, flags, in_full, table


def flagged(text):
    return "".join(flags([Learned("a.wav", 1, text, {}, "")]))


@pytest.mark.parametrize(
    "caption",
    ["pop, Female Vocals", "a singer and no drums", "no drums, soft voice", "no drums just vocals", "抒情,女声"],
)
def test_vocals_over_no_lyrics_are_flagged(caption):
    assert "no lyrics" in flagged(SongText(caption)) and "no lyrics" in flagged(SongText(caption, "[Intro]\n[Verse]"))
    assert not flagged(SongText(caption, "la la"))


@pytest.mark.parametrize(
    "caption", ["piano, no vocals", "without any lead vocals", "vocal chops", "singing bowls", "trap"]
)
def test_captions_of_instrumentals_are_not(caption):
    assert not flagged(SongText(caption))


def test_a_trigger_word_alone_is_no_caption_unless_it_was_asked_for():
    assert "no caption" in flagged(SongText(custom_tag="zz")) and "no caption" in flagged(
        SongText("zz", custom_tag="zz")
    )
    assert not flagged(SongText(custom_tag="zz", tag_position="replace"))


def test_a_songs_line_says_where_its_caption_and_its_lyrics_came_from():
    sung = SongText("city\npop", "[Verse]\none\n\ntwo", 112, "A minor", language="ja")
    sources = {"caption": "*.json", "lyrics": "tags", "bpm": "tags"}
    assert table([Learned("夜.mp3", 239.6, sung, sources, ""), Learned("fog.wav", 5, SongText(), {}, "")]) == [
        "song     length  bpm  key      language  caption from  lyrics from",
        "夜.mp3   4:00    112  A minor  ja        *.json        tags",
        "  caption: city pop",
        "  lyrics: one / two (2 lines)",
        "fog.wav  0:05    -    -        -         -             -",
        "  caption: -",
    ]


@pytest.mark.parametrize("long", ["word " * 99, "夜" * 300])
def test_the_table_fits_100_columns_whatever_the_songs(long):
    text = SongText(long, "\n".join([long] * 120), 199, long, language=long)
    lines = table([Learned(long, 7000, text, {"caption": long, "lyrics": long}, "")])
    assert 90 < max(map(columns_wide, lines)) <= 100


def test_a_song_in_full_holds_both_prompts_letter_for_letter():
    text = SongText("slow\n  waltz", "[Verse]\n one  two\n\n" + "la " * 200, 90, custom_tag="zz")
    shown = "\n".join(in_full(Learned("a.wav", 61.9, text, {"caption": "*.json", "lyrics": "*.lrc"}, "")))
    assert text.caption_prompt(61) in shown
    assert text.lyric_prompt() in shown
    assert shown.startswith("a.wav, from *.json (caption), *.lrc (lyrics)")


@pytest.mark.parametrize("word", ["TBD", "nein", "暂无歌词"])
def test_lyrics_of_one_short_word_are_flagged(word):
    assert f"its whole lyrics are {word!r}" in flagged(SongText("piano", word))
