"""Reading cue sheets, and matching them with their recordings."""

import pytest

from acestep_lora import InputError
from acestep_lora.tools.songs.cues import Track, read_cue, sheets_of
from acestep_lora.tools.songs.song import Song

SHEET = """REM GENRE Jazz
TITLE "The Album"
FILE "Live Set.wav" WAVE
  TRACK 01 AUDIO
    TITLE "Café"
    INDEX 01 00:00:00
  TRACK 02 AUDIO
    TITLE "Late"
    INDEX 00 100:58:00
    INDEX 01 101:02:30
"""
TRACKS = [Track(0, "Café"), Track(101 * 60 * 25 + 2 * 25 + 10, "Late")]


def sheets_in(folder, sheets, *songs, code_page=None):
    for name, content in sheets.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    entries = [Song(folder / name, name) for name in songs]
    found = sheets_of(sorted(folder.glob("*.[cC][uU][eE]")), entries, code_page)
    return {path.name: sheet.tracks for path, sheet in found.items()}, entries


@pytest.mark.parametrize(
    "content",
    [
        SHEET,
        SHEET.replace("\n", "\r\n").encode("utf-8-sig"),
        SHEET.encode("utf-16"),
        SHEET.replace("\n", "\r"),
        SHEET.replace("\n", " \n\n").replace(" 0", "\t0"),
        SHEET.replace("INDEX", "index").replace("TRACK", "Track").replace("Live Set.wav", "LIVE SET.WAV"),
        SHEET.replace('"', ""),
        SHEET.replace('"Live Set.wav"', "“Live Set.wav”"),
        SHEET.replace("Live Set.wav", "C:\\Rips\\Live Set.wav"),
    ],
    ids=["plain", "bom", "utf-16", "cr", "spaces", "case", "unquoted", "curly", "windows path"],
)
def test_a_sheet_cuts_the_recording_that_it_names_in_any_format(tmp_path, content):
    tracks, _ = sheets_in(tmp_path, {"sheet.CUE": content}, "Live Set.flac", "other.flac")
    assert tracks == {"Live Set.flac": TRACKS}


@pytest.mark.parametrize("name", ["renamed.cue", "renamed.flac.cue"])
def test_a_sheet_whose_file_is_gone_cuts_its_namesake(tmp_path, name):
    assert sheets_in(tmp_path, {name: SHEET}, "renamed.flac")[0] == {"renamed.flac": TRACKS}


def test_a_sheet_in_a_code_page_needs_that_named_only_if_its_file_cannot_be_found_without(tmp_path):
    sheet = {"a.cue": SHEET.replace("Live Set", "Café").encode("cp1252")}
    assert [track.start for track in sheets_in(tmp_path, sheet, "a.flac")[0]["a.flac"]] == [
        track.start for track in TRACKS
    ]
    with pytest.raises(InputError, match="--encoding"):
        sheets_in(tmp_path, sheet, "Café.flac")
    assert sheets_in(tmp_path, sheet, "Café.flac", code_page="cp1252")[0] == {"Café.flac": TRACKS}


def test_a_sheet_that_fits_no_song_is_named(tmp_path, capsys):
    assert sheets_in(tmp_path, {"sheet.cue": SHEET}, "other.flac")[0] == {}
    assert "sheet.cue is not used, since no song here is 'Live Set.wav'" in capsys.readouterr().err


def test_an_album_with_a_file_for_each_track_is_not_cut_or_doubted(tmp_path, capsys):
    sheet = 'FILE "1.wav" WAVE\nTRACK 01 AUDIO\nINDEX 01 00:00:00\nTRACK 02 AUDIO\nINDEX 00 03:00:00\n'
    sheet += 'FILE "2.wav" WAVE\nINDEX 01 00:00:00\n'
    assert sheets_in(tmp_path, {"album.cue": sheet}, "1.flac", "2.flac")[0] == {}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("101:02:30", "101:02:75", "line 10: '101:02:75' is not minutes:seconds:75ths"),
        ("101:02:30", "101.02", "line 10: '101.02' is not minutes"),
        ("101:02:30", "00:00:00", "line 10: the track does not start after the one before it"),
        ("INDEX 01 00", "INDX 01 00", "line 4: the track has no start"),
        ("INDEX 01 101", "INDX 01 101", "line 7: the track has no start"),
        (SHEET, "1. Café 0:00", "lists no tracks"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(InputError, match=message):
        read_cue(SHEET.replace(old, new), "a.cue")


def test_a_recording_with_a_bad_sheet_is_left_out(tmp_path):
    _, [entry] = sheets_in(tmp_path, {"a.cue": SHEET.replace(":30", ":99")}, "a.flac")
    assert str(entry.problem).startswith("a.cue, line 10")


def test_two_sheets_must_agree(tmp_path):
    _, [entry] = sheets_in(tmp_path, {"a.cue": SHEET, "b.cue": SHEET.replace("Late", "Later")}, "Live Set.wav")
    assert entry.problem is None
    _, [entry] = sheets_in(tmp_path, {"b.cue": SHEET.replace("101:", "102:")}, "Live Set.wav")
    assert str(entry.problem) == "a.cue and b.cue give it different tracks; keep one"
