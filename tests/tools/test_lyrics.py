"""Lyrics as players, sites, transcribers and people write them."""

import random

import pytest

from acestep_lora import InputError
from acestep_lora.tools.songs.lyrics import read_lyrics
from acestep_lora.tools.songs.planning import lyrics_in_file

VTT = """WEBVTT - a title
Kind: captions

NOTE made by hand,
over two lines

STYLE
::cue { color: red }

first
00:01.000 --> 00:04.000 align:start position:0%
<v Anna>♪ one &amp; ♪</v>

00:05.000 --> 00:09.000
<c.loud>two</c>"""
ROLLING_VTT = """WEBVTT

00:01.000 --> 00:02.000
one<00:01.500><c> more</c>

00:02.000 --> 00:02.010
one more

00:02.010 --> 00:04.000
one more
one<00:03.000><c> more</c>"""
TTML = """<tt xmlns="http://www.w3.org/ns/ttml" xmlns:ttm="http://www.w3.org/ns/ttml#metadata"><body><div begin="1.5">
<p begin="1.5s"><span>one</span>
  <span>more</span><span ttm:role="x-translation">uno</span></p><p begin="1:02.5">two<br/>three</p></div></body></tt>"""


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
        ("1\n00:00:01,000 --> 00:00:04,000\n{\\an8}<i>one</i>", "one"),
        ("WEBVTT\n\n00:01.000 --> 00:04.000\none", "one"),
        ("WEBVTT\nKind: captions", ""),
        ("1\n00:00:01,000 --> 00:00:04,000\n[Music]\n\n2\n00:00:05,000 --> 00:00:09,000\n♪", ""),
        (TTML, "one more\ntwo\nthree"),
        ("[00:00.00]作曲：田中\n[00:05.00]纯音乐，请欣赏", "[Instrumental]"),
        (VTT, "one &\ntwo"),
        (ROLLING_VTT, "one more\none more"),
        ("0:00:01.000,0:00:04.000\none\n\n0:00:05.000,0:00:09.000\ntwo", "one\ntwo"),
        ("0:05\none\n0:09\ntwo", "one\ntwo"),
        ("[id:$00]\n[hash:9f]\n[total:0]\n[00:01.00]one", "one"),
        ("[ti:Unsynced]\n[ar:Me]\none", "one"),
        ("[Verse] (0:15)\none\n[Chorus] 0:40-1:05\ntwo", "[Verse]\none\n[Chorus]\ntwo"),
        (
            "[00:01.00]v1: one\n[00:02.00]v2: two\n[00:04.00]女：three\n[00:06.00]Jo: <00:06.00>four",
            "one\ntwo\nthree\nfour",
        ),
        ("[00:00.00]one\n[00:00.00]two\n[00:00.00]three", "one\ntwo\nthree"),
        ("[00:01.00][Verse]\n[00:01.00]one\n[00:05.00][Chorus]\n[00:05.00]two", "[Verse]\none\n[Chorus]\ntwo"),
        ("[Artist: Eve]\n[00:01.00][00:04.00]one\n[00:04.00][00:08.00]two", "one\ntwo"),
        ("<p>I&#39;m <b>one</b><br>\ntwo<BR />three</p>", "I'm one\ntwo\nthree"),
    ],
)
def test_stamps_and_markup_go_without_a_remark(stamped, sung):
    lyrics = read_lyrics(stamped)
    assert lyrics.text == sung
    assert lyrics.remarks == []


@pytest.mark.parametrize(
    "text",
    [
        "3:00 in the morning",
        "it is\n4:44\n\nagain",
        "9:05 train\n  is  late\n\n\n[Al: softly]\nla",
        "[Verse 1: Anna]\nShe said: go home\nR&B; rock & roll <3\n<a cappella>\n[Chorus]\n(ooh) A B\n#1 in my heart",
        "Music by the river\nHome - at last",
        "[Guitar Solo]\n鼓起勇气 向前走\n[Female vocals: soft]\nWords fail me",
        "그대 손을 잡고\nBaby hold on\n밤이 깊어가\n우리 둘만 tonight",
    ],
)
def test_other_lyrics_stay_as_they_are(text):
    lyrics = read_lyrics(text)
    assert lyrics.text == text
    assert lyrics.remarks == []


@pytest.mark.parametrize(
    ("typed", "sung"),
    [
        ("(0:15) one\n(0:40) two\n(0:10) three", "one\ntwo\nthree"),
        ("[00:15] one\n[00:40] two\n[00:10] three", "one\ntwo\nthree"),
        ("[0:15.0] one\n[0:40.0] two\n[0:10.0] three", "one\ntwo\nthree"),
        ("[00:05.00]one\n[00:40.00]two\n\n[00:03.00]three", "one\ntwo\n\nthree"),
        ("0:15 one\n0:40 two\n0:10 three", "one\ntwo\nthree"),
        ("[00:05.00]one\n[00:40.00]two\n[Side B]\n[00:03.00]three", "one\ntwo\n[Side B]\nthree"),
        ("[00:05.00]one\n[00:40.00]two\n[00:00.00][Side B]\n[00:03.00]three", "one\ntwo\n[Side B]\nthree"),
    ],
)
def test_typed_times_reorder_nothing_and_time_nothing(typed, sung):
    lyrics = read_lyrics(typed)
    assert lyrics.text == sung
    assert lyrics.timed == []


def test_an_lrc_file_is_sorted_however_it_writes_its_times():
    assert read_lyrics("[0:09]two\n[0:01]one", is_from_a_player=True).text == "one\ntwo"


@pytest.mark.parametrize(
    ("text", "timed"),
    [
        (
            "[Verse]\n[00:01.50]one\n\n[Chorus]\n[00:09.00]two",
            [(1.5, "[Verse]"), (1.5, "one"), (9, ""), (9, "[Chorus]"), (9, "two")],
        ),
        ("1\n01:00:01,250 --> 01:00:04,000\none\ntwo", [(3601.25, "one"), (3601.25, "two")]),
        ("[00:00:05] one\n[01:02:03] two", [(5, "one"), (3723, "two")]),
        ("[00:01.00][01:00.00]one\n[00:09.00]two", [(1, "one"), (9, "two"), (60, "one")]),
        ("0:05\none\n1:09\ntwo", [(5, "one"), (69, "two")]),
        ("[00:00.00]one\n[00:00.00]two", []),
        ("one\ntwo", []),
        (TTML, [(1.5, "one more"), (62.5, "two"), (62.5, "three")]),
    ],
)  # fmt: skip
def test_each_line_gets_its_time(text, timed):
    assert read_lyrics(text).timed == timed


@pytest.mark.parametrize(
    ("text", "sung", "named"),
    [
        ("[00:00.00]雨 - 某人\n[00:01.00]词：甲\n[00:02.00]混音师：乙\n[00:09.00]雨", "雨 - 某人\n雨", "词：甲"),
        ("[00:00.00]작사: 가\n[00:09.00]비가 와\n[03:00.00]Mixing engineer: Kim", "비가 와", "engineer: Kim"),
        ("[00:00.00]作曲：田中\n[00:01.00]歌：鈴木\n[00:02.00]Produced by Kim\n[00:09.00]雨", "雨", "'歌：鈴木'"),
        ("Words & Music: Eve Holm\n\none\nWriter(s): Eve Holm", "one", "Writer(s)"),
        ('{"t":0,"c":[{"tx":"x"}]}\n[00:09.00]one', "one", '{"t":0'),
        ("[00:01.00]雨\n[00:05.00]風\n[00:01.00]ame\n[00:05.00]kaze\n[00:01.00]rain\n[00:05.00]air", "雨\n風", "ame"),
        ("3 ContributorsTin Cup Lyrics\none", "one", "3 Contributors"),
    ],
)  # fmt: skip
def test_what_the_form_proves_unsung_is_left_out_and_quoted(text, sung, named):
    lyrics = read_lyrics(text)
    assert lyrics.text == sung
    assert lyrics.remarks[0].startswith("left out")
    assert named in lyrics.remarks[0]


@pytest.mark.parametrize(
    "line",
    [
        *["Written by Eve Holm", "© 2021 Tin Cup Music", "more at example.com", "Anna & Ben: hello", "Chorus:"],
        *["(Repeat chorus)", "[b]loud[/b]", "bpm = 92", "You might also liketwo", "two12Embed", "**[Chorus]**"],
        *["Am  F  C/G", "[Am]one [F]two", "Guitar solo (0:20)", "作曲／田中", "four\\nfive", "Music: all I need"],
    ],
)
def test_what_only_a_guess_could_tell_is_kept_and_quoted_once(line):
    text = f"one\n{line}\ntwo\n{line}\nthree"
    lyrics = read_lyrics(text)
    assert lyrics.text == text
    (remark,) = lyrics.remarks
    assert f"kept, but perhaps not sung: {line!r}." in remark


def test_a_second_line_of_one_time_and_one_script_may_be_a_second_voice():
    lyrics = read_lyrics("[00:01.00]uno\n[00:01.00]one\n[00:05.00]dos\n[00:05.00]two")
    assert lyrics.text == "uno\none\ndos\ntwo"
    assert "'one', 'two'" in lyrics.remarks[0]


def test_times_repeat_a_line_but_not_without_limit():
    times = "".join(f"[00:{second:02}.00]" for second in range(60))
    assert read_lyrics(times + "round and round").text == "\n".join(["round and round"] * 60)
    with pytest.raises(InputError, match="over 20 times"):
        read_lyrics(times + "la " * 1000)


WORDS = ["rain", "Key", "music", "by", "tempo", "Lyrics", "la,", "oh!", "(ooh)", "99", "дождь", "雨", "it's", "&"]
TRICKY_LINES = [
    *[
        "他鼓起勇气说：我爱你",
        "Hold on - hold on",
        "Two words: Goodbye Love",
        "一曲终了：再见",
        "Mastermind: Me",
    ],
    *["Key: to my heart", "Tempo: slow", "Music: all I need", "Words by Heart", "Written by the wind", "Him: hello"],
    *["Verse 2:", "<Repeat>", "#blessed", "# one", "4:44", "1", "Instrumental", "You might also like", "Embed"],
    *["NOTE to self", "duration: forever", "x = y", "3:00 at night", "Tin Cup Lyrics", "An instrumental part of me"],
]


def in_cues(lines, header, time):
    return header + "".join(
        f"{n}\n{time.format(n)} --> {time.format(n + 1)}\n{line}\n\n" for n, line in enumerate(lines)
    )


FORMS = {
    "plain": lambda lines: "\r\n".join(lines),
    "verses": lambda lines: " \n\n".join(lines),
    "keys": lambda lines: "caption: calm\nlyrics:\n" + "\n".join(lines),
    "elements": lambda lines: "<LYRICS>\n" + "\n".join(lines) + "\n</LYRICS>",
    "sections": lambda lines: "# Caption\ncalm\n# Lyrics\n" + "\n".join(lines) + "\n# Metadata\nbpm: 90",
    "transcriber": lambda lines: "# Languages\nen\n# Lyrics\n" + "\n".join(lines),
    "lrc": lambda lines: "[ti:Tin]\n" + "".join(f"[00:{n:02}.50]{line}\n" for n, line in enumerate(lines)),
    "credited lrc": lambda lines: "[00:00.00]作词：甲\n" + FORMS["lrc"](lines) + "[09:00.00]Composer: Eve Holm",
    "typed times": lambda lines: "".join(f"(0:{n:02}) {line}\n" for n, line in enumerate(lines)),
    "srt": lambda lines: in_cues(lines, "", "00:00:{:02},000"),
    "vtt": lambda lines: in_cues(lines, "WEBVTT\n\n", "00:{:02}.000"),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_sung_line_is_lost_or_moved(tmp_path, form):
    rng = random.Random(0)
    for _ in range(300):
        lines = [" ".join(rng.choices(WORDS, k=rng.randint(1, 5))) + " now" for _ in range(rng.randint(2, 12))]
        for line in rng.choices(TRICKY_LINES, k=rng.randint(0, 9)):
            lines.insert(rng.randint(0, len(lines)), line)
        (tmp_path / "a.txt").write_bytes(FORMS[form](lines).encode())
        sung = lyrics_in_file(tmp_path / "a.txt", None)["lyrics"]
        assert [line for line in sung.splitlines() if line] == lines


@pytest.mark.parametrize(
    ("page", "sung"),
    [
        (
            "1 ContributorOar Lyrics“Oar” is a waltz about… Read More [Intro]\nRow\nOn and onEmbed",
            "[Intro]\nRow\nOn and on",
        ),
        ("Row\nSee Tin Cup LiveGet tickets as low as $40You might also likeOn and on1.2KEmbed", "Row\nOn and on"),
        ("4 ContributorsOar Lyrics\nRow\nYou might also like\nOn\n3Embed", "Row\nOn"),
        ("Row\nOn\n\n---\nLyrics provided by Example\n© 2020 Tin Cup Music", "Row\nOn"),
        ("https://lyrics.example/oar\n\nRow\nOn\nSource: Example\nSongwriters: Eve Holm", "Row\nOn"),
        ("[00:00.00]Lyrics from example.com\n[00:05.00]Row\n[00:09.00]On\n[03:00.00]Subtitles by Eve", "Row\nOn"),
        ("Lyrics not available", ""),
        ("Unfortunately, we are not licensed to display the full lyrics for this song.", ""),
        ("Thank you.\nThank you.\nSous-titrage Société Exemple", ""),
        ("Thank you\nFor the rain\nThank you", "Thank you\nFor the rain\nThank you"),
        ("Th\u0435 w\u03bfrd\u2009is\u200b h\u0435r\u0435", "The word is here"),
        ("М\u0065сяц св\u0065тит, baby", "Месяц светит, baby"),
        ("DJом на μs", "DJом на μs"),
    ],
)
def test_a_providers_text_and_marks_are_removed(page, sung):
    assert read_lyrics(page).text == sung


def test_whispers_remarks_and_farewells_go_wherever_they_stand():
    invented = ["[Music]", "(upbeat music)", "♪♪", "Thanks for watching!", "Thank you.", "字幕by someone"]
    draft = "\n".join(
        f"[00:0{second}.00] {line}" for second, line in enumerate(["♪ Row ♪", *invented, "Thank you for the rain"])
    )
    assert read_lyrics(draft, is_drafted=True).text.split("\n\n") == ["Row", "Thank you for the rain"]
