"""The table of songs, and what it flags."""

import pytest

from acestep_lora.tools.songs.overview import Learned, flags, table
from acestep_lora.tools.songs.prompts import SongText


def flagged(text, sources=None):
    return "".join(flags([Learned("a.wav", 1, text, sources or {}, "")]))


@pytest.mark.parametrize(
    "caption",
    ["pop, Female Vocals", "a singer and no drums", "no drums, soft voice", "no drums just vocals", "抒情,女声"],
)
def test_vocals_over_no_lyrics_are_flagged(caption):
    assert "no lyrics" in flagged(SongText(caption)) and "no lyrics" in flagged(SongText(caption, "[Intro]\n[Verse]"))
    assert not flagged(SongText(caption, "la"))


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
    assert "is read as lyrics" in flagged(SongText(lyrics="slow piano"), {"lyrics": "*.txt"})


def test_the_table_has_a_song_a_line():
    sung = SongText("city\npop", "[Verse]\none\n\ntwo", 112, "A minor", language="ja")
    sources = {"caption": "*.json", "lyrics": "tags", "bpm": "draft", "keyscale": "draft"}
    assert table([Learned("夜.mp3", 239.6, sung, sources, ""), Learned("fog.wav", 5, SongText(), {}, "")]) == [
        "song     length  lyrics   bpm  key      language  from                                              caption",
        "夜.mp3   4:00    2 lines  112  A minor  ja        *.json (caption), tags (lyrics), draft (bpm key)  city pop",
        "fog.wav  0:05    none     -    -        -         -                                                 -",
    ]
