"""Lyrics with time stamps."""

import pytest

from acestep_lora.tools.songs.lyrics import read_lyrics


@pytest.mark.parametrize(
    ("stamped", "sung"),
    [
        ("[ar:Me]\n[offset:+5]\n[00:10.00][01:02.00]again\n[00:01.00] one\n[00:30.5]two", "one\nagain\ntwo\nagain"),
        ("[Verse]\n[0:01]one\n\n[Chorus]\n[0:09]two\n[0:12]\n[Outro]", "[Verse]\none\n\n[Chorus]\ntwo\n\n[Outro]"),
        ("[00:01.00]<00:01.00> one <00:01.50> two", "one two"),
        ("[00:01:85]one\n[00:02:10]two", "one\ntwo"),
        ("[00:00.000 --> 00:04.000]  one\n[01:00:04.000 --> 01:00:09.000]  two", "one\ntwo"),
        ("[Verse]\n0:05 one\n0:09 - two", "[Verse]\none\ntwo"),
        ("1\n00:00:01,000 --> 00:00:04,000\none\n\n2\n00:00:05,000 --> 00:00:09,000\ntwo\n99", "one\ntwo\n99"),
        ("WEBVTT\n\n00:01.000 --> 00:04.000\none", "one"),
        ("0:05\none\n0:09\ntwo", "one\ntwo"),
        ("[id:$00]\n[hash:9f]\n[total:0]\n[00:01.00]one", "one"),
        ("[ti:Unsynced]\n[ar:Me]\none", "one"),
    ],
)
def test_stamps_go_and_lines_come_in_the_order_sung(stamped, sung):
    assert read_lyrics(stamped).text == sung


@pytest.mark.parametrize(
    "text", ["3:00 in the morning", "it is\n4:44\n\nagain", "9:05 train\n  is  late\n\n\n[Al: softly]\nla"]
)
def test_other_lyrics_stay_as_they_are(text):
    assert read_lyrics(text).text == text
