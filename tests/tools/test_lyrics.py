"""Lyrics as players, sites, transcribers and people write them."""

import random

import pytest

from acestep_lora import InputError
from acestep_lora.tools.songs.lyrics import read_lyrics
from acestep_lora.tools.songs.sidecars import lyrics_in_file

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
        (VTT, "one &\ntwo"),
        (ROLLING_VTT, "one more\none more"),
        ("0:00:01.000,0:00:04.000\none\n\n0:00:05.000,0:00:09.000\ntwo", "one\ntwo"),
        ("0:05\none\n0:09\ntwo", "one\ntwo"),
        ("[id:$00]\n[hash:9f]\n[total:0]\n[00:01.00]one", "one"),
        ("[ti:Unsynced]\n[ar:Me]\none", "one"),
        ("[Verse] (0:15)\none\n[Chorus] 0:40-1:05\ntwo", "[Verse]\none\n[Chorus]\ntwo"),
        (
            "[00:01.00]v1: one\n[00:01.00]v2: two\n[00:04.00]女：three\n[00:06.00]Jo: <00:06.00>four",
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
    assert read_lyrics("[0:09]two\n[0:01]one", is_lrc_file=True).text == "one\ntwo"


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
    ],
)  # fmt: skip
def test_each_line_gets_its_time(text, timed):
    assert read_lyrics(text).timed == timed


@pytest.mark.parametrize(
    ("text", "sung", "named"),
    [
        ("[00:00.00]雨 - 某人\n[00:01.00]词：甲\n[00:02.00]混音师：乙\n[00:09.00]下雨了", "下雨了", "雨 - 某人"),
        ("[00:00.00]작사: 가\n[00:09.00]비가 와\n[03:00.00]Mixing: Kim", "비가 와", "'Mixing: Kim'"),
        ("[00:00.00]作曲：田中\n[00:01.00]歌：鈴木\n[00:02.00]Produced by Kim\n[00:09.00]雨", "雨", "'歌：鈴木'"),
        ('{"t":0,"c":[{"tx":"x"}]}\n[00:09.00]one', "one", '{"t":0'),
        ("[00:00.00]Composer: Eve\n[00:05.00]This track is an instrumental", "[Instrumental]", "an instrumental"),
        ("[00:01.00]uno\n[00:01.00]one\n[00:05.00]dos\n[00:05.00]two\n[00:09.00]oh", "uno\ndos\noh", "'one', 'two'"),
        ("[00:01.00]雨\n[00:05.00]風\n[00:01.00]ame\n[00:05.00]kaze\n[00:01.00]rain\n[00:05.00]air", "雨\n風", "ame"),
        ("3 ContributorsTin Cup Lyrics\none\nYou might also liketwo1.2KEmbed", "one\ntwo", "'1.2KEmbed'"),
        ("9 ContributorsTin LyricsA song of tin… Read More [Verse]\none", "[Verse]\none", "9 Contributors"),
        ("one\nSee Eve LiveGet tickets as low as $35You might also like\ntwoEmbed", "one\n\ntwo", "See Eve Live"),
    ],
)  # fmt: skip
def test_what_the_form_shows_to_be_unsung_is_left_out_and_quoted(text, sung, named):
    lyrics = read_lyrics(text)
    assert lyrics.text == sung
    (remark,) = lyrics.remarks
    assert remark.startswith("left out")
    assert named in remark


@pytest.mark.parametrize(
    "line",
    [
        "Written by Eve Holm",
        "Paroles et musique : Eve Holm",
        "Tin Cup Songtext",
        "© 2021 Tin Cup Music",
        "more at example.com",
        "Him: hello",
        "Anna & Ben: hello",
        "Chorus:",
        "(Repeat chorus)",
        "Sáng tác: Trần Văn",
        "Writer(s): Eve Holm",
        "Tin Cup - The Band",
        "[b]loud[/b]",
        "bpm = 92",
        "120 BPM",
        "You might also like",
        "**[Chorus]**",
        "## Chorus",
        "{title: Tin Cup}",
        "Am  F  C/G",
        "[Am]one [F]two",
        "Guitar solo (0:20)",
        "<tt>one</tt>",
        "作曲／田中",
        "Musik von Eve Holm",
        "(c) 2021 Tin Cup",
        "Chorus (x2)",
        "Припев",
        "[English Translation]",
        "A song of tin.[Verse 1]",
        "four\\nfive",
    ],
)
def test_what_only_a_guess_could_tell_is_kept_and_quoted(line):
    text = f"one\ntwo\nthree\n{line}"
    lyrics = read_lyrics(text)
    assert lyrics.text == text
    (remark,) = lyrics.remarks
    assert f"kept, but perhaps not sung: {line!r}" in remark


@pytest.mark.parametrize(
    ("text", "lines", "named"),
    [
        ("[00:01.00]one\n[00:05.00]two\n[00:05.00]ooh\n[00:09.00]three", 4, "translation: 'ooh'"),
        ("[00:01.00]uno\n[00:05.00]one\n[00:05.00]dos\n[00:09.00]two\n[00:09.00]tres\n[00:12.00]three\n"
         "[00:12.00]cuatro\n[00:15.00]four", 8, "translation"),
        ("один\none\nдва\ntwo", 4, "translation: 'one', 'two'"),
        ("[00:01.00]uno\n[00:01.01]one\n[00:05.00]dos\ntwo", 4, "translation: 'one', 'two'"),
        ("[00:01.00]Words by Heart\n[00:05.00]two", 2, "not sung: 'Words by Heart'"),
        ("one / 一\ntwo / 二\nthree / 三\nfour / 四", 4, "translation: 'one / 一'"),
        ("[00:01.00]one\n[00:05.00]Music: all I need\n[00:09.00]two", 3, "'Music: all I need'"),
        ("[00:01.00]Music: all I need\n[00:05.00]two", 2, "'Music: all I need'"),
        ("[00:01.00]作词：甲\n[00:05.00]小明：下雨了\n[00:09.00]天黑了", 2, "not sung: '小明：下雨了'"),
        ("uno / one\ndos / two\ntres / three\ncinco / five", 4, "translation: 'uno / one'"),
        ("[0.0s -> 4.2s] one\n[4.2s -> 8.0s] two", 2, "may be times: '[0.0s -> 4.2s] one'"),
        ("[ar:Eve]\n[00:01.00]Tin Cup\n[00:02.00]Eve\n[00:09.00]one", 3, "not sung: 'Tin Cup', 'Eve'."),
        ("one\nYou might also like\nTin Cup\nEve\n[Chorus]\ntwo", 6, "'Tin Cup', 'Eve'."),
        ("[00:01.00]Lyrics: Eve\n[00:05.00]Anna: one\n[00:09.00]Anna: two", 2, "not sung: 'Anna: one'"),
    ],
)  # fmt: skip
def test_lines_that_may_be_sung_are_not_dropped(text, lines, named):
    lyrics = read_lyrics(text)
    assert len(lyrics.text.splitlines()) == lines
    assert lyrics.remarks[-1].startswith("kept")
    assert named in lyrics.remarks[-1]


def test_every_credit_that_is_left_out_is_quoted():
    credits = [f"Vocals {number}: Eve" for number in range(30)]
    lyrics = read_lyrics("".join(f"[00:{second:02}.00]{line}\n" for second, line in enumerate([*credits, "one"])))
    assert lyrics.text == "one"
    assert all(repr(credit) in lyrics.remarks[0] for credit in credits)


def test_times_repeat_a_line_but_not_without_limit():
    times = "".join(f"[00:{second:02}.00]" for second in range(60))
    assert read_lyrics(times + "round and round").text == "\n".join(["round and round"] * 60)
    with pytest.raises(InputError, match="over 20 times"):
        read_lyrics(times + "la " * 1000)


WORDS = ["rain", "Key", "music", "by", "tempo", "Lyrics", "la,", "oh!", "(ooh)", "99", "дождь", "雨", "it's", "&"]
TRICKY_LINES = [
    *["Key: Am", "Key: to my heart", "Repeat: 2", "Tempo: slow", "Music: all I need"],
    *["Him: hello", "Verse 2:", "[Chorus]", "<Repeat>", "#blessed", "# one", "  indented", "4:44", "1", "Instrumental"],
    *["You might also like", "Embed", "NOTE to self", "duration: forever", "file: away", "x = y", "3:00 at night"],
]


def made_up_lyrics(rng, tricky_lines):
    lines = [" ".join(rng.choices(WORDS, k=rng.randint(1, 5))) + " now" for _ in range(rng.randint(2, 12))]
    for line in rng.sample(tricky_lines, rng.randint(0, 9)):
        lines.insert(rng.randint(0, len(lines)), line)
    return lines


@pytest.mark.parametrize("opening", ["", "caption: calm\nlyrics:\n", "<LYRICS>\n", "# Languages\nen\n# Lyrics\n"])
def test_every_plain_line_comes_out_in_its_order_or_is_named(tmp_path, capsys, opening):
    rng = random.Random(0)
    # Where nothing has opened the lyrics, one of these keys makes a file of keys.
    tricky_lines = TRICKY_LINES + (["Caption: this", "Lyrics: mine"] if opening else [])
    for _ in range(300):
        lines = made_up_lyrics(rng, tricky_lines)
        text = opening + "".join(line + rng.choice(["\n", "\n", "\r\n", " \n\n"]) for line in lines)
        (tmp_path / "a.txt").write_bytes((text + "</LYRICS>" * opening.startswith("<")).encode())
        sung = lyrics_in_file(tmp_path / "a.txt", None).get("lyrics", "").splitlines()
        warnings = capsys.readouterr().err
        remaining = (line.strip() for line in sung)
        for line in map(str.strip, lines):
            assert repr(line) in warnings or line in remaining, (text, line)
