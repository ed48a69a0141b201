"""The rule that decides a song's text."""

import re

import pytest

from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.songs.fields import Reading
from acestep_lora.tools.songs.resolve import resolve_text
from acestep_lora.tools.songs.song import SongFlags
from acestep_lora.tools.songs.sources import SOURCES, Author, Layer
from helpers import ROOT
from preparing import draft_with, read_song_folder, write_texts

pytest.importorskip("av")
ENGLISH = "The kettle ticks\nbeside the door"
SPANISH = "La higuera guarda el patio"


def resolved_from(draft=(), tags=(), own=(), **flags):
    authors = {Author.DRAFT: draft, Author.TAGGER: tags, Author.USER: own}
    layers = [Layer(author, Reading(author.name, dict(fields))) for author, fields in authors.items()]
    return resolve_text(layers, SongFlags(**flags))[0]


def test_the_manual_shows_the_table_of_sources():
    manual = (ROOT / "docs/songs.md").read_text(encoding="utf-8")
    table = manual.partition("| Source | Written by |")[2].partition("\n\n")[0]
    rows = re.findall(r"(?m)^\| (.*?) \| (.*?) \|", table)
    assert rows == [(source.name, source.author.value) for source in SOURCES]


@pytest.mark.parametrize(
    ("given", "lacks_lyrics"),
    [
        ({"own": {"caption": "calm"}}, True),
        ({"own": {"bpm": "120"}}, True),
        ({"own": {"is_instrumental": "false"}}, True),
        ({"draft": {"lyrics": "[Instrumental]"}}, True),
        ({"tags": {"lyrics": "Thanks for watching!"}}, True),
        ({"instrumental": True}, False),
        ({"own": {"is_instrumental": "yes"}}, False),
        ({"own": {"lyrics": "[Instrumental]"}}, False),
    ],
)
def test_a_song_is_instrumental_only_if_the_user_said_so(given, lacks_lyrics):
    assert resolved_from(**given).lacks_lyrics == lacks_lyrics


@pytest.mark.parametrize(
    ("caption", "others", "stays"),
    [
        ("An instrumental waltz.", {"lyrics": ENGLISH}, False),
        ("Dub with no vocals.", {"lyrics": ENGLISH}, False),
        ("A waltz with a long instrumental outro.", {"lyrics": ENGLISH}, True),
        ("A ballad with a female vocal.", {"is_instrumental": "true"}, False),
        ("House with vocal chops.", {"is_instrumental": "true"}, True),
        ("Pop with Mandarin female vocals.", {"lyrics": ENGLISH, "language": "en"}, False),
        ("A man sings softly in English.", {"lyrics": SPANISH}, False),
        ("A man sings softly in Spanish.", {"lyrics": SPANISH, "language": "es"}, True),
        ("Spanish guitar and vocals, French horn.", {"lyrics": ENGLISH, "language": "en"}, True),
    ],
)
def test_a_drafted_caption_gives_way_where_it_contradicts_the_song_and_the_users_own_never(caption, others, stays):
    assert resolved_from(draft={"caption": caption}, own=others).text.caption == (caption if stays else "")
    assert resolved_from(own=others | {"caption": caption}).text.caption == caption


@pytest.mark.parametrize(
    ("tagged", "lyrics", "language"),
    [
        ("eng", ENGLISH, "en"),
        ("eng", SPANISH, "es"),
        ("deu", SPANISH, "de"),
        ("deu", "Дождь стучит", "unknown"),
        ("jpn", "ame ga furu", "ja"),
    ],
)
def test_a_tags_language_gives_way_to_the_lyrics(tagged, lyrics, language):
    layers = {"draft": {"language": "es"}, "tags": {"language": tagged}, "own": {"lyrics": lyrics}}
    assert resolved_from(**layers).text.language == language


def test_whisper_is_not_made_to_listen_in_a_tags_english():
    assert resolved_from(tags={"language": "eng"}).text.language == "unknown"
    assert resolved_from(own={"language": "eng"}).text.language == "en"


@pytest.mark.parametrize(("genre", "caption"), [("Entertainment", ""), ("www.example.com", ""), ("Dub", "Dub")])
def test_a_genre_tag_that_names_no_style_is_no_caption(genre, caption):
    assert resolved_from(tags={"genre": genre}).text.caption == caption


@pytest.mark.parametrize(
    ("edit", "caption", "origin"),
    [
        (lambda draft: draft, "given", "--caption"),
        (lambda draft: draft.replace("\n", " \r\n"), "given", "--caption"),
        (lambda draft: re.sub("=\\w+", "", draft), "given", "--caption"),  # as the release wrote it
        (lambda draft: draft.replace("a harp", "a banjo"), "a banjo", "edited draft"),
        (lambda draft: "caption: a banjo", "a banjo", "edited draft"),
    ],
)
def test_a_value_that_the_user_changed_in_a_draft_is_the_users(tmp_path, edit, caption, origin):
    write_texts(tmp_path, {"a.wav": "", "a.draft.txt": edit(draft_with(caption="a harp", bpm="90"))})
    (song,) = read_song_folder(tmp_path, caption="given")
    assert (song.description.text.caption, song.description.origins["caption"]) == (caption, origin)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.json": [{"clip": {"style": "dub", "lyrics": {"text": "la"}}}]}, SongText("dub", "la")),
        ({"a.json": {"prompt": "one\ntwo", "tags": "dub"}}, SongText("dub", "one\ntwo")),
        ({"a.json": {"prompt": "Deep dub,\nwith tape echo."}}, SongText("Deep dub,\nwith tape echo.")),
        ({"a.json": {"caption": "dub", "artist": {"language": "de"}}}, SongText("dub")),
        ({"a.txt": "Title: A\nInstrumental: yes\nStyle:\ndub\n\nIdea:\nthe sea"}, SongText("dub")),
        ({"Prompt.TXT": "dub", "lyrics.lrc": "[0:01]la"}, SongText("dub", "la")),
        ({"caption.txt": "dub", "b.wav": ""}, SongText()),
    ],
)
def test_a_field_is_chosen_by_its_shape_and_place_too(tmp_path, files, expected):
    write_texts(tmp_path, {"a.wav": ""} | files)
    assert read_song_folder(tmp_path)[0].description.text == expected


def test_lyrics_that_two_albums_could_claim_go_to_neither(tmp_path, capsys):
    write_texts(
        tmp_path, {"one/01.wav": "", "one/02.wav": "", "two/01.wav": "", "lyrics/01.txt": "la", "lyrics/02.txt": "lo"}
    )
    for folder in (tmp_path / "one", tmp_path):
        assert [song.description.lacks_lyrics for song in read_song_folder(folder)][:2] == [True, False]
        assert "lyrics/01.txt: songs in several folders have its name" in capsys.readouterr().err
