"""Files that describe many songs: spreadsheets, `metadata.jsonl`, and the official app's dataset JSON."""

import csv
import filecmp
import io
import os
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...data import normalize_name
from ...runtime import InputError, inline, listing, warn
from .fields import FIELD_OF, FILE_HEADINGS, Fields, Notes, Reading, TextFile, folded, heading, known_fields, meaning
from .song import Song
from .typed_text import read_json_lines, read_typed, read_typed_json

LONGEST_PATH = 4096


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") or path.name.lower() == "metadata.jsonl"


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def reference_in(cells: Iterable[tuple[str, Any]], headings: Iterable[str] = FILE_HEADINGS) -> str:
    """The song that a row names, under the first of these headings that it has."""
    by_heading = {heading(name): str(value).strip() for name, value in cells if isinstance(value, str | int)}
    reference = next((by_heading[name] for name in headings if by_heading.get(name)), "")
    return normalize_name(reference[:LONGEST_PATH].replace("\0", ""))


def songs_below(songs: list[Song]) -> dict[Path, list[Song]]:
    """For each folder that has any."""
    below = defaultdict(list)
    for song in songs:
        for parent in song.path.parents:
            below[parent].append(song)
    return dict(below)


class SongIndex:
    """Finds songs by a path that may come from another machine, or lack its suffix."""

    def __init__(self, songs: list[Song], folder: Path) -> None:
        self.folder = folder
        self.by_ending: dict[tuple[str, ...], list[Song]] = defaultdict(list)
        for song in songs:
            *folders, file = self.parts_of(song)
            for start in range(len(folders) + 1):
                self.by_ending[(*folders[start:], file)].append(song)
                self.by_ending[(*folders[start:], file.rpartition(".")[0])].append(song)

    def parts_of(self, song: Song) -> list[str]:
        return [folded(part) for part in song.path.relative_to(self.folder).parts]

    def ending_in(self, parts: tuple[str, ...]) -> list[Song]:
        """A bare name, or a path from this folder, means the song that is exactly there."""
        found = self.by_ending.get(parts, [])
        return [song for song in found if len(self.parts_of(song)) == len(parts)] or found

    def find(self, reference: str, file: TextFile) -> list[Song]:
        """Those whose paths share the longest ending with it."""
        parts = tuple(folded(part) for part in re.split(r"[\\/]", reference.strip()) if part not in ("", "."))
        endings = (parts[start:] for start in range(len(parts)))
        ending = next((ending for ending in endings if ending in self.by_ending), None)
        if not ending:
            return []
        found = self.ending_in(parts) if ending == parts else self.by_ending[ending]
        found = [song for song in found if song.path.name in reference] or found
        if len(found) == 1 and len(ending) == 1 and len(parts) > 1 and found[0].path.parent != self.folder:
            file.notes.add(found[0].name, f"{file.name} names it in another folder, and is taken to mean this song")
        return found


def ambiguous(where: str, reference: str, found: list[Song]) -> str:
    names = listing(song.name for song in found)
    return f"{where} names {reference}, which could be {names}; write its folder and suffix"


# Spreadsheets


class Row(NamedTuple):
    line: int
    reference: str  # to the song
    cells: list[tuple[str, Any]]  # each with its heading
    overflows: bool


def find_header(lines: list[str]) -> tuple[int, str] | None:
    """The first line that has a `file` column and a known one, and its delimiter."""
    for number, line in enumerate(lines):
        for delimiter in ",;\t":
            headings = {heading(cell) for cell in line.split(delimiter)}
            if headings.intersection(FILE_HEADINGS) and headings.intersection(FIELD_OF):
                return number, delimiter
    return None


def read_rows(path: Path, code_page: str | None) -> list[Row]:
    if is_json_lines(path):
        objects = read_json_lines(path, code_page)
        return [Row(line, reference_in(row.items()), list(row.items()), False) for line, row in objects.items()]
    lines = read_typed(path, code_page).split("\n")
    header = find_header(lines)
    if not header:
        warn(f"{inline(path)} is ignored: no line of it has the headings `file` and one of `caption`, `bpm` or `key`")
        return []
    start, delimiter = header
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        headings = next(reader)
        for values in reader:
            if not any(value.strip() for value in values):
                continue
            cells = list(zip(headings, values, strict=False))
            overflows = any(value.strip() for value in values[len(headings) :])
            rows.append(Row(start + reader.line_num, reference_in(cells), cells, overflows))
    except csv.Error as error:
        where = f"{inline(path)}, line {start + reader.line_num},"
        raise InputError(f"{where} is not valid CSV ({error}); check the quotation marks") from error
    return rows


def read_table(
    path: Path, code_page: str | None, index: SongIndex, file: TextFile
) -> Iterator[tuple[Song, str, Fields]]:
    """Yield each song that a row names, with the place of that row and its fields."""
    absent = []
    for row in read_rows(path, code_page):
        where = f"{file.name}, line {row.line},"
        found = index.find(row.reference, file)
        if not found:
            absent.append(f"{row.reference or 'no file'} (line {row.line})")
        for song in found:
            with song.left_out_if_bad():
                if len(found) > 1:
                    raise InputError(ambiguous(where, row.reference, found))
                if row.overflows:
                    raise InputError(f"{where} has more cells than headings; put text with commas in quotes")
                yield song, where, known_fields(row.cells, file)
    if absent:
        file.note(f"it names {len(absent)} that are not among the songs: {listing(absent, 3)}")


def read_tables(tables: list[Path], folder: Path, songs: list[Song], notes: Notes) -> dict[Song, list[Reading]]:
    """Return what the tables say of each song. One describes the songs in and below its own folder, or else all."""
    below = songs_below(songs)
    readings = defaultdict(list)
    given: dict[tuple[Song, str], tuple[Any, str]] = {}  # for a song and a field: the value, and the row that gave it
    for path in tables:
        scope = path.parent if path.parent in below else folder
        file = TextFile(normalize_name(path.relative_to(folder).as_posix()), notes)
        code_page = below[scope][0].flags.encoding
        for song, where, fields in read_table(path, code_page, SongIndex(below[scope], scope), file):
            readings[song].append(Reading(file.name, fields))
            for name, text in fields.items():
                value, first = given.setdefault((song, name), (meaning(name, text), where))
                if value != meaning(name, text):
                    song.problem = song.problem or InputError(
                        f"{first} and {where} disagree about its {name}; keep one"
                    )
    return readings


# The dataset JSON


class DatasetFile:
    """It decides which songs count, and its values win."""

    def __init__(self, path: Path, code_page: str | None) -> None:
        self.path = path
        if is_json_lines(path):
            content: Any = list(read_json_lines(path, code_page).values())
        else:
            content = read_typed_json(path, code_page)
        if not isinstance(content, dict):
            content = {"samples": content}
        self.samples: Any = content.get("samples")
        is_list = isinstance(self.samples, list) and all(isinstance(sample, dict) for sample in self.samples)
        if not is_list or not self.samples:
            raise InputError(
                f'{inline(path)} has no list of songs under "samples"; name the dataset JSON of the official app'
            )
        metadata = content.get("metadata")
        self.settings = {heading(key): value for key, value in metadata.items()} if isinstance(metadata, dict) else {}

    def genre_ratio(self) -> float:
        given = self.settings.get("genreratio") or 0
        if isinstance(given, dict | list) or not re.fullmatch(r"100(\.0+)?|\d{1,2}(\.\d+)?", str(given)):
            shown = reprlib.repr(given)
            raise InputError(f"{inline(self.path)}: genre_ratio {shown} is not a number from 0 to 100; correct it")
        return float(given)

    def choose(self, songs: list[Song], folder: Path, notes: Notes) -> dict[Song, Reading]:
        """Return its songs, each with what it says of them. Some may lie outside the folder."""
        file = TextFile(normalize_name(self.path.name), notes)
        shared = known_fields([(key, self.settings.get(key)) for key in ("customtag", "tagposition")], file)
        index = SongIndex(songs, folder)
        by_place = {os.path.realpath(song.path): song for song in songs}
        chosen: dict[Song, Reading] = {}
        for number, sample in enumerate(self.samples, 1):
            where = f"{self.path}, song {number},"
            reference = reference_in(sample.items(), ("audiopath", "filename", *FILE_HEADINGS))
            place = os.path.realpath(self.path.parent / reference.replace("\\", "/"))
            found = [by_place[place]] if place in by_place else index.find(reference, file)
            is_elsewhere = place not in by_place and os.path.isfile(place)
            if is_elsewhere and not any(filecmp.cmp(place, song.path, shallow=False) for song in found):
                by_place[place] = Song(Path(place), normalize_name("/".join(Path(place).parts[-2:])))
                found = [by_place[place]]

            song = found[0] if len(found) == 1 else Song(Path(place), reference or f"song {number}")
            fields: Fields = {}
            with song.left_out_if_bad():
                if len(found) > 1:
                    raise InputError(ambiguous(where, reference, found))
                if not found:
                    raise InputError(
                        f"{where} names {reference or 'no file'}, which is not among the songs; correct it"
                    )
                if song in chosen:
                    raise InputError(f"{where} names {reference} a second time; keep one")
                fields = shared | known_fields(sample.items(), file)
            chosen[song] = Reading(file.name, fields)
        if others := [song.name for song in songs if song not in chosen]:
            notes.general.append(f"{inline(self.path)} leaves out {listing(others)}")
        return chosen
