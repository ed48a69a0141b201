"""Song descriptions as people save them."""

import json

import pytest

from acestep_lora import InputError
from acestep_lora.settings import MAX_REPEATS
from acestep_lora.tools.song_text import SongText, read_values, song_text
from acestep_lora.tools.songs import lists
from preparing import draft_with, read_song_folder

pytest.importorskip("av")
VERSE = "[Verse]\nRain on the roof\nTea in the pot"


@pytest.fixture
def read(tmp_path):
    """Each song's description, or its problem. A file without text is a song."""

    def run(files, encoding="utf-8", **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(
                text if isinstance(text, str) else json.dumps(text), encoding=encoding, newline="\r\n"
            )
        return {
            song.name: str(song.problem or "") or song.description.text
            for song in read_song_folder(tmp_path, **options)
        }

    return run


def test_the_prompts_byte_for_byte():
    text = SongText("calm", "la\nla", 90, "C# major", "4", "en", custom_tag="zz")
    start = "# Instruction\nFill the audio semantic mask based on the given conditions:\n\n# Caption\n"
    metas = "\n\n# Metas\n- bpm: {}\n- timesignature: {}\n- keyscale: {}\n- duration: 31 seconds\n<|endoftext|>\n"
    assert text.caption_prompt(31) == start + "zz, calm" + metas.format(90, 4, "C# major")
    assert SongText().caption_prompt(31) == start + metas.format("N/A", "N/A", "N/A")
    assert text.lyric_prompt() == "# Languages\nen\n\n# Lyric\nla\nla<|endoftext|>"
    assert SongText().lyric_prompt() == "# Languages\nunknown\n\n# Lyric\n[Instrumental]<|endoftext|>"


@pytest.mark.parametrize(
    ("caption", "position", "expected"),
    [
        ("a", "append", "a, zz"),
        ("a", "replace", "zz"),
        ("", "prepend", "zz"),
        ("zz, a", "prepend", "zz, a"),
        ("jazz", "prepend", "zz, jazz"),
    ],
)
def test_the_trigger_word(caption, position, expected):
    assert SongText(caption, custom_tag="zz", tag_position=position).final_caption() == expected


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("bpm", {"120": 120, "119,6": 120, " 90.0 BPM": 90, "１２０": 120, "1,2E+02": 120, 0: None, "N/A": None}),
        ("keyscale", {"c#m": "C# minor", "Bb": "Bb major", "F♯ MINOR": "F# minor", "bbm": "Bb minor", "8A": "A minor"}),
        ("keyscale", {"E\xa0flat  major": "Eb major", "B": "B major", "1B": "B major", "AM": "A major"}),
        ("keyscale", {"1d": "C major", "1m": "A minor", "6d": "B major", "Ｎ／Ａ": ""}),
        ("language", {"jp": "ja", "ger": "de", "zh-Hans-CN": "zh", "yue": "yue", "Swedish": "sv", "und": "unknown"}),
        ("lyrics", {"[instrumental]": "[Instrumental]", "[Inst]": "[Instrumental]", "N/A": "[Instrumental]"}),
        ("timesignature", {"4/4": "4", "6 / 8": "6", 3: "3", "4,0": "4"}),
        ("language", {"EN": "en", "pt-BR": "pt", "Japanese": "ja", "": "unknown"}),
    ],
)
def test_metas_as_people_write_them(name, cases):
    assert [song_text({name: given}) for given in cases] == [(SongText(**{name: one}), []) for one in cases.values()]


@pytest.mark.parametrize(
    "fields", [{"bpm": "90-120"}, {"language": "Elvish"}, {"keyscale": "D dorian"}, {"timesignature": "04-Apr"}]
)
def test_a_meta_that_is_not_understood_is_named(fields):
    text, (doubt,) = song_text(fields)
    assert text == SongText() and all(name in doubt and value in doubt for name, value in fields.items())


def test_a_language_code_that_the_model_lacks_is_passed_on_with_a_warning(capsys):
    assert song_text({"language": "af-ZA"}) == (SongText(language="af"), [])
    assert "language 'af' is used as it is" in capsys.readouterr().err
    assert song_text({"language": "jp"}) == (SongText(language="ja"), [])
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_every_sidecar_in_every_encoding(read, encoding):
    keyed = "Caption: café\n  au lait\nTEMPO : 98,0\nKey: Am\nTime Signature: 3/4\ntrigger: zz\n"
    keyed += "Lyrics:\nkey: to it\n\nend\n"
    songs = read(
        {
            "v1.2.WAV": "", "V1.2.Caption.TXT": "café\n", "v1.2.lyrics.txt": "wins", "v1.2.txt": "loses",
            "v1.mp3": "", "v1.txt": keyed,
            "sub/v1.flac": "", "sub/v1.txt": "[Verse]  \nÅh: plain\n",
            "sub/j.m4a": "", "sub/j.caption.txt": "loses",
            "sub/j.json": {"Caption": "wins", "bpm": 80, "language": None},
            "._v1.mp3": "", "__MACOSX/v1.mp3": "",
        },
        encoding,
        code_page="cp1252",
    )  # fmt: skip
    assert songs == {
        "v1.2.WAV": SongText("café", "wins"),
        "v1.mp3": SongText("café\n  au lait", "key: to it\n\nend", 98, "A minor", "3", custom_tag="zz"),
        "sub/v1.flac": SongText(lyrics="[Verse]\nÅh: plain"),
        "sub/j.m4a": SongText("wins", bpm=80),
    }


def test_an_unknown_code_page_is_asked_for(read):
    files = {"a.wav": "", "a.caption.txt": "静かな曲"}
    assert "--encoding" in read(files, "cp932")["a.wav"]
    assert read(files, "cp932", code_page="cp932")["a.wav"].caption == "静かな曲"


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_csv_as_a_spreadsheet_saves_it(read, capsys, delimiter):
    rows = [
        'My "songs, file list|||',
        "|||",
        " File | BPM |Key|CAPTION|",
        'D:\\x\\one\\A.wav|"120,4"|Am|"a, b;\nc"|',
        "",
    ]
    rows += ["two/a|90||", "b.v2|||", "gone.wav|1|C|x"]
    files = {"one/a.wav": "", "two/a.wav": "", "b.v2.mp3": "", "b.v2.caption.txt": "kept", "two/a.json": {"bpm": 1}}
    assert read(files | {"List.CSV": "\n".join(rows).replace("|", delimiter)}, "utf-8-sig") == {
        "one/a.wav": SongText("a, b;\nc", bpm=120, keyscale="A minor"),
        "two/a.wav": SongText(bpm=90),
        "b.v2.mp3": SongText("kept"),
    }
    assert "names 1 that are not among the songs: gone.wav (line 9)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"y/a.wav": "", "l.csv": "file,bpm\na.wav,90"}, "could be x/a.wav, y/a.wav"),
        ({"l.csv": "file,caption\na.wav,calm, slow"}, "more cells than headings"),
        ({"l.csv": "file,bpm\na.wav,90\na,91"}, "l.csv, line 2, and l.csv, line 3, disagree about its bpm"),
        ({"x/a.json": "{caption: 1}"}, "not valid JSON"),
        ({"x/a.txt": "caption: a\nbpm: 1\ntempo: 2"}, "two values for bpm"),
    ],
)
def test_what_is_ambiguous_is_named(read, files, message):
    songs = read({"x/a.wav": "", "good.wav": ""} | files)
    assert message in songs["x/a.wav"] and songs["good.wav"] == SongText()


def test_an_open_quotation_mark_swallows_no_rows(read):
    with pytest.raises(InputError, match="l.csv.*quotation marks"):
        read({"a.wav": "", "l.csv": 'file,caption\na.wav,"calm\nb.wav,loud\n'})


def test_lyrics_that_look_like_a_key_stay_lyrics(read, capsys):
    assert read({"a.wav": "", "a.txt": "Key: to my heart\nis lost"})["a.wav"].lyrics == "Key: to my heart\nis lost"
    assert "perhaps not sung: 'Key: to my heart'" in capsys.readouterr().err


@pytest.mark.parametrize("bare", [False, True])
def test_the_official_dataset_json(read, tmp_path, capsys, bare):
    samples = [
        {"audio_path": "C:\\Users\\x\\one\\a.wav", "caption": "first", "bpm": None, "custom_tag": ""},
        {"audio_path": "../two/a.wav", "filename": "a.wav", "timesignature": 4, "custom_tag": "own"},
        {"audio_path": "/gone/b.wav"},
    ]
    dataset = samples if bare else {"metadata": {"custom_tag": "zz", "tag_position": "append"}, "samples": samples}
    files = {"one/a.wav": "", "two/a.wav": "", "two/a.caption.txt": "second", "extra.wav": "", "sets/d.json": dataset}
    songs = read(files, dataset_json=tmp_path / "sets/d.json")
    captions = [songs[name].final_caption() for name in ("one/a.wav", "two/a.wav")]
    assert captions == (["first", "own, second"] if bare else ["first, zz", "second, own"])
    assert "not among the songs" in songs["/gone/b.wav"] and "leaves out extra.wav" in capsys.readouterr().err


def test_lyrics_after_a_key_never_vanish_silently(read, capsys):
    songs = read({"a.wav": "", "a.txt": "Genre: rock\n\n[Verse]\nla", "b.wav": "", "b.txt": "caption: x\n[Verse]\nla"})
    assert (
        songs["a.wav"].lyrics.endswith("[Verse]\nla")
        and "b.txt: the lines after its caption" in capsys.readouterr().err
    )


def test_unread_files_are_named_but_not_a_cover(read, capsys):
    read({"a.wav": "", "a.lyrics.txt.txt": "la", "a.md": "la", "b.dsf": "", "a.jpg": ""})
    assert "nothing reads a.lyrics.txt.txt, a.md, b.dsf." in capsys.readouterr().err


@pytest.mark.parametrize("inside", ["", "inner/"])
def test_previews_and_comparisons_are_no_songs(read, inside):
    run = ["run_info.json", "samples/b.wav"]
    comparison = ["compare.html", "base.wav", "step_000010.wav"]
    assert list(read(dict.fromkeys(["a.wav", *(inside + name for name in run + comparison)], ""))) == ["a.wav"]


def test_a_description_goes_to_the_file_that_it_names(read, tmp_path):
    dataset = [{"audio_path": str(tmp_path / "b/01.wav"), "caption": "b"}]
    read({"songs/a/01.wav": "one", "b/01.wav": "another", "d.json": dataset})
    assert [entry.path for entry in read_song_folder(tmp_path / "songs", tmp_path / "d.json")] == [
        tmp_path / "b/01.wav"
    ]


ELEMENTS = f"""<CAPTION>\nbrushes\n</CAPTION>\n<LYRICS>\n{VERSE}\n</LYRICS>\n<BPM>92</BPM>
<KEYSCALE>F major</KEYSCALE>\n<TIMESIGNATURE>3</TIMESIGNATURE>\n<DURATION>150</DURATION>\n<LANGUAGE>en</LANGUAGE>"""
SECTIONS = f"# Caption\nbrushes\n\n## lyrics\n{VERSE}\n\n# Metadata\nbpm: 66\n- vocal_language: en"
SIDE_STEP = f"""caption: brushes\ngenre: jazz\nsignature: 3/4\nis_instrumental: false\ncustom_tag: kvx\nrepeat: 1
duration: 150\nlyrics:\n{VERSE}"""


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.txt": ELEMENTS}, SongText("brushes", VERSE, 92, "F major", "3", "en")),
        ({"a.txt": "brushes", "a.lyrics": VERSE}, SongText("brushes", VERSE)),
        ({"a.txt": "Slow brushes. It rains.\n"}, SongText("Slow brushes. It rains.")),
        ({"a.txt": "Instrumental"}, SongText()),
        ({"a_caption.txt": "brushes", "a-lyrics.txt": VERSE}, SongText("brushes", VERSE)),
        ({"a.caption": "brushes", "a.pt-BR.lrc": "[00:01.00]um"}, SongText("brushes", "um")),
        ({"a.en-orig.srt": "00:00:01,000 --> 00:00:02,000\none", "a.de.srt": "eins"}, SongText(lyrics="one")),
        ({"a.txt": SECTIONS}, SongText("brushes", VERSE, 66, language="en")),
        ({"a.txt": "# Caption\ncaption: fog\n# Lyrics\nlyrics: la"}, SongText("fog", "la")),
        ({"a.json": {"tags": ["fog", "rain"], "norm_lyrics": VERSE}}, SongText("fog, rain", VERSE)),
        ({"a.json": {"bpm": None, "cot_bpm": 96, "cot_keyscale": "Em"}}, SongText(bpm=96, keyscale="E minor")),
        ({"a_prompt.txt": "brushes", "a_lyrics.txt": VERSE}, SongText("brushes", VERSE)),
        ({"a_lyrics.wav": "", "a_lyrics.txt": VERSE}, SongText()),
        ({"a.lyrics.txt": f"# Languages\nen\n\n# Lyrics\n{VERSE}"}, SongText(lyrics=VERSE, language="en")),
        ({"a.txt": f"# Languages\njp\n# Lyric\n{VERSE}"}, SongText(lyrics=VERSE, language="ja")),
        ({"a.lrc": "[ti:A]\n[lang:en]\n[00:09.00]two\n[00:01.50]one"}, SongText(lyrics="one\ntwo", language="en")),
        ({"a.txt": "[ar:Me]\n[00:01]one"}, SongText(lyrics="one")),
        ({"a.txt": SIDE_STEP}, SongText("brushes", VERSE, timesignature="3", genre="jazz", custom_tag="kvx")),
        ({"a.txt": "# mine\ncaption: fog\n# by hand\nbpm: 60\n# end"}, SongText("fog", bpm=60)),
        ({"a.txt": "# mine\nTempo (BPM): 60\n"}, SongText(bpm=60)),
        ({"a.txt": "bpm:\nrepeat:\nduration: 150"}, SongText()),
        ({"a.txt": "She said: hello\nI said: bye"}, SongText(lyrics="She said: hello\nI said: bye")),
        ({"a.json": {"keyScale": "Am", "key": "A minor"}}, SongText(keyscale="A minor")),
        ({"a.json": {"vocal_language": "jp"}}, SongText(language="ja")),
        ({"l.csv": "File Name,Tempo (BPM),Lyric,key_scale\na,90,la,Am"}, SongText("", "la", 90, "A minor")),
        ({"a.txt": 'caption = "fog"\nbpm = 92'}, SongText("fog", bpm=92)),
        ({"a.txt": "caption: fog\nlyrics: |\n  one\n\n  two"}, SongText("fog", "one\n\ntwo")),
        ({"a.caption.txt": "caption: fog\nbpm: 92"}, SongText("fog", bpm=92)),
        ({"a.caption.txt": "fog\nMood: grey\nBPM: 92\nLang = en"}, SongText("fog\nMood: grey", bpm=92, language="en")),
        ({"a.json": {"description": "fog", "genre": "drone"}}, SongText("fog", genre="drone")),
        ({"a.txt": "Prompt: fog\n  and rain"}, SongText("fog\n  and rain")),
        ({"a.json": {"caption": "fog", "lyrics": False, "trigger": False}}, SongText("fog")),
        ({"l.csv": "file;lyrics\na;No"}, SongText()),
        ({"l.csv": "file;lyrics\na;FALSCH"}, SongText()),
        ({"Metadata.JSONL": '\n{"File_Name": "a.wav", "prompt": "fog", "bpm": 92}\n\n'}, SongText("fog", bpm=92)),
        ({"a.elrc": "[00:01.00]<00:01.00>one"}, SongText(lyrics="one")),
        ({"Lyrics/A.LRC": "[00:01.00]one", "Lyrics/a.txt": "one"}, SongText(lyrics="one")),
        ({"a.json": {"caption": "<b>R&amp;B</b>", "lyrics": "\x1b[32mla\xa0la\x1b[0m"}}, SongText("R&B", "la la")),
        ({"a.txt": "go, run, hide", "a.caption.txt": "fog"}, SongText("fog", "go, run, hide")),
        ({"a.txt": "lang: en", "a.json": {"language": "unknown", "bpm": 0}}, SongText(language="en")),
    ],
)  # fmt: skip
def test_each_tools_form_is_read_without_a_warning(read, capsys, files, expected):
    assert read({"a.wav": ""} | files)["a.wav"] == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "lyrics",
    [
        "<Verse>\nla\n<Instrumental>\n<Repeat>\nla",
        "Verse:\nla la\nInstrumental:\nChorus:\nna na",
        "Verse 1:\nla\n\nRepeat: 2",
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.lyrics.txt"])
def test_a_section_named_like_a_key_stays_in_the_lyrics(read, name, lyrics):
    assert read({"a.wav": "", name: lyrics})["a.wav"] == SongText(lyrics=lyrics)


def test_an_element_that_is_never_closed_is_named(read):
    assert "add </LYRICS>" in read({"a.wav": "", "a.txt": "<CAPTION>x</CAPTION>\n<LYRICS>\nla"})["a.wav"]


def test_the_unused_keys_of_a_file_get_one_line(read, capsys):
    settings = {"caption": "calm", "seed": 1, "shift": 3, "lyrics": "la", "raw_lyrics": "lah"}
    table = "file,bpm,Mood,Year\na,90,sad,\nb,90,glad,1999"
    songs = read({"a.wav": "", "a.json": settings, "b.wav": "", "b.json": settings, "l.csv": table})
    assert songs["a.wav"] == songs["b.wav"] == SongText("calm", "la", 90)
    assert sorted(capsys.readouterr().err.splitlines()) == [
        "warning: a.json, b.json: these keys are not used: raw_lyrics, seed, shift",
        "warning: l.csv: these keys are not used: Mood, Year",
    ]


def test_subtitles_in_several_languages_are_ambiguous_unless_there_are_other_lyrics(read):
    assert "a.de.vtt, a.en.vtt; keep the sung" in read({"a.wav": "", "a.en.vtt": "one", "a.de.vtt": "eins"})["a.wav"]
    assert read({"a.lyrics.txt": "one"})["a.wav"] == SongText(lyrics="one")


def test_lyrics_of_megabytes_are_refused(read):
    assert "over the limit of 500,000" in read({"a.wav": "", "a.lyrics.txt": "la la\n" * 100_000})["a.wav"]


def test_the_order_of_precedence(read, tmp_path, capsys):
    weakest_first = {
        "a.draft.txt": draft_with(lyrics="take 0"),
        "a.srt": "1\n00:00:01,000 --> 00:00:02,000\ntake 1",
        "a.lrc": "[00:01]take 2",
        "lyrics/a.txt": "take 3",
        "a_lyrics.txt": "take 4",
        "a.lyrics": "take 5",
        "a.txt": "lyrics: take 6",
        "a.lyrics.txt": "take 7",
        "a.json": {"lyrics": "take 8"},
        "l.csv": "file,lyrics\na,take 9",
    }
    for number, (name, text) in enumerate(weakest_first.items()):
        assert read({"a.wav": "", name: text})["a.wav"].lyrics == f"take {number}"
    dataset = {"d.json": [{"audio_path": "a.wav", "lyrics": "last"}]}
    assert read(dataset, dataset_json=tmp_path / "d.json")["a.wav"].lyrics == "last"
    err = capsys.readouterr().err
    assert "a.wav: d.json overrides the lyrics of l.csv" in err and "draft" not in err


def test_only_typed_lyrics_outrank_is_instrumental(read, capsys):
    marked = {f"{name}.{suffix}": "is_instrumental: yes" for name in "abc" for suffix in ("wav", "txt")}
    songs = read(
        marked | {"a.draft.txt": draft_with(bpm="90", language="en", lyrics="la"), "b.lrc": "la", "c.lyrics.txt": "la"}
    )
    assert songs == {"a.wav": SongText(bpm=90), "b.wav": SongText(), "c.wav": SongText(lyrics="la")}
    err = capsys.readouterr().err
    assert "b.wav: it is marked as instrumental, so" in err and "c.wav: it is marked as instrumental but" in err


def test_a_csv_in_an_albums_folder_describes_that_album(read):
    files = {"01.wav": "", "one/01.wav": "", "two/01.wav": ""}
    songs = read(files | {"one/l.csv": "file,bpm\n01.wav,91", "two/l.tsv": "file\tbpm\n01\t92"})
    assert [songs[name].bpm for name in files] == [None, 91, 92]


def test_two_csvs_that_disagree_are_ambiguous(read):
    tables = {"songs.csv": "file,key,bpm\na,Am,90\nb,Am,", "songs_old.csv": "file,key,bpm\na,Am,80\nb,A minor,70"}
    songs = read({"a.wav": "", "b.wav": ""} | tables)
    assert "songs.csv, line 2, and songs_old.csv, line 2, disagree about its bpm" in songs["a.wav"]
    assert songs["b.wav"] == SongText(bpm=70, keyscale="A minor")


def test_the_work_for_a_csv_grows_with_its_rows_and_not_their_square(read, monkeypatch):
    compared = []
    monkeypatch.setattr(lists, "folded", lambda name: compared.append(name) or name)
    names = [f"album{number}/01.wav" for number in range(100)]
    table = "file,bpm\n" + "".join(f"{name},{60 + number}\n" for number, name in enumerate(names))
    songs = read(dict.fromkeys(names, "") | {"l.csv": table})
    assert [songs[name].bpm for name in names] == list(range(60, 160)) and 100 <= len(compared) < 1000


@pytest.mark.parametrize(
    ("files", "expected", "named"),
    [
        (
            {"a.txt": f"lyrics:\n{VERSE}\n\ncaption: fog\n  and rain\nbpm: 92"},
            SongText("fog\n  and rain", VERSE, 92),
            "read as keys and not sung: 'caption: fog'",
        ),
        ({"a.txt": "lyrics:\none\nbpm: 92\ntwo"}, SongText(lyrics="one\nbpm: 92\ntwo"), "not sung: 'bpm: 92'"),
        ({"a.txt": "one\ntwo\nLyrics: Eve"}, SongText(lyrics="one\ntwo"), "left out, as credits"),
        ({"a.txt": "caption: fog\nbpm: 90\nstray words"}, SongText("fog", bpm=90), "left out: 'stray words'"),
        ({"a.txt": "Lyrics: Eve\n\none"}, SongText(lyrics="Eve\n\none"), "'Eve' is sung"),
        ({"a.txt": "Him: hello\nHer: bye"}, SongText(lyrics="Him: hello\nHer: bye"), "not sung: 'Him: hello'"),
        ({"a.txt": "go, run, hide", "a.json": {"caption": "fog"}}, SongText("fog", "go, run, hide"), "as its lyrics"),
        ({"a.txt": "a, b, c", "a.json": {"caption": "fog", "lyrics": "la"}}, SongText("fog", "la"), "is left out"),
        ({"a.caption.txt": "fog", "a.json": {"description": "Out now!"}}, SongText("fog"), "of *.json is left out"),
        (
            {"a.txt": "Description: tall\none"},
            SongText(lyrics="Description: tall\none"),
            "not sung: 'Description: tall'",
        ),
        ({"l.csv": "file,lyrics\na,words/a.txt"}, SongText(lyrics="words/a.txt"), "not sung: 'words/a.txt'"),
    ],
)
def test_a_guess_is_named(read, capsys, files, expected, named):
    assert read({"a.wav": ""} | files)["a.wav"] == expected
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("value", ['""', "[]", "#N/A", '"no"', "false  # nobody sings"])
def test_lyrics_that_say_nothing_are_not_sung(read, value):
    assert read({"a.wav": "", "a.txt": f"caption: fog\nlyrics: {value}"}) == {"a.wav": SongText("fog")}


def test_a_name_may_start_with_a_dot(read, capsys):
    songs = read({".38 Tins/a.wav": "", ".cache/b.wav": "", "...And On.lrc": "one", ".DS_Store": ""})
    assert list(songs) == [".38 Tins/a.wav"]
    assert "nothing reads ...And On.lrc. " in capsys.readouterr().err


def test_lyrics_of_true_are_not_understood():
    text, (doubt,) = song_text({"lyrics": True})
    assert text == SongText()
    assert "write the words" in doubt


def test_only_the_lyrics_that_are_used_are_doubted_or_timed(read, tmp_path, capsys):
    read({"a.wav": "", "a.lrc": "[00:00.00]Music: Eve\n[00:01.00]one", "a.lyrics.txt": "two"})
    assert "Eve" not in capsys.readouterr().err
    (entry,) = read_song_folder(tmp_path)
    assert entry.description.timed_lyrics == []


def test_a_folder_of_lyrics_serves_the_songs_that_it_names_clearly(read, capsys):
    songs = dict.fromkeys(["flac/one/01.wav", "flac/two/01.wav", "flac/two/02.wav", "live/mp3/03.wav"], "")
    lyrics = {
        "Songtexte/one/01.txt": "eins",
        "Songtexte/02.lyrics.txt": "zwei",
        "live/歌词/03.lrc": "[00:01.00]三",
        "Songtexte/01.txt": "whose?",
        "Songtexte/three/02.txt": "another album's",
        "lyrics translated/03.txt": "three",
    }
    found = read(songs | lyrics)
    assert [found[name].lyrics for name in songs] == ["eins", "[Instrumental]", "zwei", "三"]
    assert (
        "nothing reads Songtexte/01.txt, Songtexte/three/02.txt, lyrics translated/03.txt." in capsys.readouterr().err
    )


def test_a_folder_of_lyrics_may_lie_beside_the_one_that_is_named(read, tmp_path):
    read({"mp3/a.wav": "", "lyrics/a.txt": "one"})
    (entry,) = read_song_folder(tmp_path / "mp3")
    assert entry.description.text.lyrics == "one"
    assert entry.description.origins == {"lyrics": "lyrics/a.txt"}


@pytest.mark.parametrize("name", ["metadata.jsonl", "train.jsonl"])
def test_json_lines_as_the_dataset_file(read, tmp_path, capsys, name):
    songs = read({"audio/a.wav": "", name: '{"audio": "audio/a.wav", "prompt": "fog"}'}, dataset_json=tmp_path / name)
    assert songs == {"audio/a.wav": SongText("fog")}
    assert not capsys.readouterr().err


def test_an_ordinary_album_gives_no_warning(read, capsys):
    others = ["Cover.JPG", "Scans/back.png", "Album.m3u8", "Album.log", "Thumbs.db", "desktop.ini", ".DS_Store"]
    read(dict.fromkeys(["01 Rain.wav", *others], "") | {"01 Rain.lrc": "[ti:Rain]\n[00:01.00]one\n[00:05.00]two"})
    assert not capsys.readouterr().err


def test_repeat_has_the_trainers_limit():
    assert read_values({"repeat": MAX_REPEATS}) == ({"repeat": MAX_REPEATS}, [])
    for too_many in (MAX_REPEATS + 1, "9" * 5000):
        values, (doubt,) = read_values({"repeat": too_many})
        assert not values
        assert "is not understood" in doubt


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 100_000], ids=["digits", "nesting"])
@pytest.mark.parametrize("name", ["metadata.jsonl", "d.json"])
def test_a_list_with_a_huge_number_or_deep_nesting_is_refused(read, tmp_path, name, value):
    with pytest.raises(InputError, match=f"{name}.* is not valid JSON"):
        read({"a.wav": "", name: f'{{"file": "a.wav", "bpm": {value}}}'}, dataset_json=tmp_path / name)
