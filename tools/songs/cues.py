"""Cue sheets, which say where the tracks of an album or a mix start in its one audio file."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ...data import AUDIO_SUFFIXES
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, inline, read_text, warn
from .fields import folded
from .song import Song
from .typed_text import ENCODING_REMEDY, NotUnicodeError, read_typed

CD_FRAMES_PER_SECOND = 75
CUE_TIME = re.compile(r"(\d{1,4}):([0-5]?\d)(?::([0-6]?\d|7[0-4]))?")
QUOTED = re.compile(r'["“](.*)["”]')
FILE_TYPES = ("WAVE", "MP3", "AIFF", "FLAC", "BINARY", "MOTOROLA")


class Track(NamedTuple):
    start: int  # in the model's frames
    title: str


class Sheet(NamedTuple):
    """What a cue sheet says of one audio file."""

    name: str
    tracks: list[Track]


def unquoted(text: str) -> str:
    quoted = QUOTED.match(text)
    return quoted[1] if quoted else text


def file_named(words: list[str]) -> str:
    if words and words[-1].upper() in FILE_TYPES:
        words = words[:-1]
    return unquoted(" ".join(words)).replace("\\", "/")


def start_frame(time: str, where: str) -> int:
    match = CUE_TIME.fullmatch(time)
    if not match:
        raise InputError(f"{where}: {time[:20]!r} is not minutes:seconds:75ths, such as 63:05:74; correct it")
    minutes, seconds, cd_frames = map(int, match.groups("0"))
    return round((60 * minutes + seconds + cd_frames / CD_FRAMES_PER_SECOND) * FRAMES_PER_SECOND)


def read_cue(text: str, name: str) -> dict[str, list[Track]]:
    """The tracks of each file that the sheet names. A track starts at its INDEX 01, where a player starts it."""
    tracks_in: dict[str, list[Track]] = defaultdict(list)
    file = ""
    title = ""
    unplaced = ""  # the place of a TRACK line whose INDEX 01 has not come yet
    for number, line in enumerate(text.split("\n"), 1):
        command, *words = line.split() or [""]
        command = command.upper()
        where = f"{name}, line {number}"
        if command == "FILE":
            file = file_named(words)
        elif command == "TRACK":
            if unplaced:
                break
            unplaced = where
            title = ""
        elif command == "TITLE" and unplaced:
            title = unquoted(" ".join(words))
        elif command == "INDEX" and words[:1] in (["01"], ["1"]):
            start = start_frame("".join(words[1:]), where)
            if tracks_in[file] and start <= tracks_in[file][-1].start:
                raise InputError(f"{where}: the track does not start after the one before it; correct the time")
            tracks_in[file].append(Track(start, title))
            unplaced = ""
    if unplaced:
        raise InputError(f"{unplaced}: the track has no start; add a line such as INDEX 01 03:20:00")
    if not tracks_in:
        raise InputError(f"{name} lists no tracks; correct or remove it")
    return dict(tracks_in)


def without_format(path: Path) -> str:
    """A sheet often still names the wav that a flac was made from."""
    if path.suffix.lower() in (*AUDIO_SUFFIXES, ".ape", ".wv", ".tta", ".tak", ".mka", ".wma"):
        path = path.with_suffix("")
    return " ".join(folded(os.path.normpath(path)).split())


def cuts_in(path: Path, code_page: str | None) -> dict[str, list[Track]]:
    """Return the tracks of each file that has several. The times are ASCII, so undecodable titles do no harm."""
    text = read_typed(path, code_page) if code_page else read_text(path, errors="replace")
    return {file: tracks for file, tracks in read_cue(text, path.name).items() if len(tracks) > 1}


def sheets_of(sheet_files: list[Path], songs: list[Song], code_page: str | None) -> dict[Path, Sheet]:
    """The sheet that cuts each recording: the one that names it, else the one that has its name."""
    songs_at = defaultdict(list)
    for song in songs:
        songs_at[without_format(song.path)].append(song)
    sheets: dict[Path, Sheet] = {}
    for path in sheet_files:
        namesakes = songs_at[without_format(path.with_suffix(""))]
        try:
            tracks_in = cuts_in(path, code_page)
        except NotUnicodeError:
            raise
        except InputError as error:
            warn(f"{inline(error)}. The sheet is not used")
            for song in namesakes:
                song.problem = song.problem or error
            continue
        for file, tracks in tracks_in.items():
            named = songs_at[without_format(path.parent / file)]
            named = named or songs_at[without_format(path.parent / file.rpartition("/")[2])]
            its_songs = named or (namesakes if len(tracks_in) == 1 else [])
            if not its_songs and "\N{REPLACEMENT CHARACTER}" in file:
                raise NotUnicodeError(f"{inline(path)} is not Unicode text; {ENCODING_REMEDY}")
            if not its_songs:
                warn(f"{inline(path.name)} is not used, since no song here is {file!r}; correct its FILE line")
            for song in its_songs:
                first = sheets.setdefault(song.path, Sheet(path.name, tracks))
                if [track.start for track in first.tracks] != [track.start for track in tracks]:
                    song.problem = song.problem or InputError(
                        f"{first.name} and {path.name} give it different tracks; keep one"
                    )
    return sheets
