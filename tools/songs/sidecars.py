"""A song folder's descriptions: the text files beside each song, a CSV at the top, and the official dataset JSON."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...console import InputError, listing, warn
from ...data import AUDIO_SUFFIXES, MANIFEST_FILE, plain_name
from ...files import read_text, same_content
from ...run_folder import INFO_FILE

Fields = dict[str, Any]
SPELLINGS = {
    "caption": [],
    "genre": [],
    "lyrics": [],
    "bpm": ["tempo"],
    "keyscale": ["key", "scale"],
    "timesignature": ["signature", "time_signature", "sig"],
    "language": ["lang"],
    "is_instrumental": [],
    "custom_tag": ["trigger"],
    "tag_position": [],
}
FIELD_OF = {spelling: name for name, others in SPELLINGS.items() for spelling in (name, *others)}
SIDECARS = (".caption.txt", ".txt", ".lyrics.txt", ".json")
MEANT_FOR_US = (".txt", ".json", ".csv", ".lrc", ".rtf", ".docx", ".xlsx", ".wma", ".ape", ".wv", ".mp4")
FILE_COLUMNS = {"file", "filename", "file_name"}


@dataclass
class Entry:
    """A song and all that describes it."""

    path: Path
    name: str  # its path within the folder, with forward slashes
    fields: Fields = field(default_factory=dict)
    problem: str | None = None


def folded(name: str) -> str:
    return plain_name(name).casefold()


def heading(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def visible_files(folder: Path) -> list[Path]:
    """Through links too, each folder once, without runs' previews and the `._song.wav` that macOS leaves on disks."""
    files: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or (seen and INFO_FILE in names):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not re.match(r"\.\w|__MACOSX", name))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith("._")]
    return files


def read_typed(path: Path, code_page: str | None) -> str:
    """Also reads a Windows code page, which no file names. Only Western text can be told by its looks."""
    try:
        return read_text(path)
    except InputError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
    unknown = InputError(
        f"{path} is neither UTF-8 nor {code_page or 'Western European'} text; save it as UTF-8, or name its code page "
        "with --encoding (cp1251 for Cyrillic, cp932 for Japanese, gbk for Chinese)"
    )
    guess = "mbcs" if sys.platform == "win32" else "cp1252"
    try:
        text = path.read_bytes().decode(code_page or guess)
    except UnicodeError as error:
        raise unknown from error
    if not code_page:
        is_western = "é".encode(guess, "replace") == b"\xe9"
        if "\0" in text or (is_western and re.search(r"[\xc0-\xff]{3}|[^\x00-\x7f]{4}|Ã[\x80-\xbf]", text)):
            raise unknown
        warn(f"{path} is not UTF-8 and was read as {guess}; if its accents look wrong, give --encoding")
    return re.sub(r"\r\n?", "\n", text)


def known_fields(pairs: Iterable[tuple[str, Any]], origin: Path) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        name = FIELD_OF.get(heading(key))
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = ("\n" if name == "lyrics" else ", ").join(value)
        if not name or value is None or not str(value).strip():
            continue
        if isinstance(value, dict | list):
            raise InputError(f"{origin}: {key} is neither text nor a number; correct it")
        value = plain_name("\n".join(line.rstrip() for line in str(value).strip().splitlines()))
        if fields.setdefault(name, value) != value:
            raise InputError(f"{origin} gives two values for {name}, {fields[name]!r} and {value!r}; keep one")
    return fields


def read_song_txt(path: Path, text: str) -> Fields:
    """Plain lyrics, or `key: value` lines."""
    pairs: list[list[str]] = []
    unkeyed = []
    for line in text.strip().split("\n"):
        key, colon, value = line.replace("：", ":", 1).partition(":")
        if colon and heading(key) in FIELD_OF and not (pairs and pairs[-1][0] == "lyrics"):
            pairs.append([FIELD_OF[heading(key)], value])
        elif pairs:
            pairs[-1][1] += "\n" + line
        else:
            unkeyed.append(line)
    versed = [name for name, value in pairs if name != "lyrics" and re.search(r"\n\s*[\n\[]", value.strip())]
    runs_on = versed or any("\n" in value.strip() and name != "genre" for name, value in pairs)
    if not {"caption", "lyrics"} & {name for name, _ in pairs} and (unkeyed or runs_on):
        if pairs:
            warn(
                f"{path} is read as lyrics, though a line looks like its {pairs[0][0]}; if it is, add a `lyrics:` line"
            )
        return known_fields([("lyrics", text)], path)
    if versed:
        warn(
            f"{path}: the lines after its {versed[0]} continue it; if they are lyrics, put a `lyrics:` line before them"
        )
    if unkeyed:
        warn(f"{path} has text before its first `key: value` line, which is ignored: {unkeyed[0][:60]}")
    return known_fields(((name, value) for name, value in pairs), path)


def parsed_json(path: Path, code_page: str | None) -> Any:
    text = read_typed(path, code_page)
    try:
        return json.loads(text, strict=False) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it") from error


def read_sidecars(song: Path, beside: list[Path], code_page: str | None) -> Fields:
    """Later files override earlier ones, as in the official tool."""
    fields: Fields = {}
    for suffix in SIDECARS:
        found = [path for path in beside if folded(path.name) == folded(song.stem + suffix)]
        found = [path for path in found if path.name.startswith(song.stem)] or found
        if len(found) > 1:
            raise InputError(f"{listing(path.name for path in found)} differ only in letter case; keep one")
        for path in found:
            if suffix == ".json":
                if not isinstance(content := parsed_json(path, code_page), dict):
                    raise InputError(f"{path} should hold a JSON object, in curly brackets; correct it")
                fields |= known_fields(content.items(), path)
            elif suffix == ".txt":
                fields |= read_song_txt(path, read_typed(path, code_page))
            else:
                fields |= known_fields([(suffix.split(".")[1], read_typed(path, code_page))], path)
    return fields


def songs_named(reference: str, entries: list[Entry]) -> list[Entry]:
    """Those whose paths share the longest ending with a path that may come from another machine, or lack its suffix."""
    parts = [folded(part) for part in re.split(r"[\\/]", reference.strip()) if part not in ("", ".")]

    def likeness(entry: Entry) -> tuple[int, bool, bool]:
        own = folded(entry.name).split("/")
        if parts[-1:] != own[-1:]:
            own[-1] = own[-1].rpartition(".")[0]
        shared = len(os.path.commonprefix([own[::-1], parts[::-1]]))
        # A bare name, or a path from this folder, means the song that is exactly there.
        return shared, shared == len(own) == len(parts), shared > 0 and entry.path.name in reference

    scores = [likeness(entry) for entry in entries]
    best = max(scores, default=(0,))
    found = [entry for entry, score in zip(entries, scores, strict=True) if score == best and best[0]]
    if len(found) == 1 and best[0] == 1 and len(parts) > 1 and "/" in found[0].name:
        warn(f"{reference.strip()} is taken to mean {found[0].name}, though its folder has another name")
    return found


def ambiguous(where: str, reference: str, found: list[Entry]) -> str:
    return (
        f"{where} names {reference}, which could be {listing(one.name for one in found)}; write its folder and suffix"
    )


def csv_rows(path: Path, code_page: str | None) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The headings, and each row with its line number. The header is the first line with a `file` column."""
    lines = read_typed(path, code_page).split("\n")
    for start, line in enumerate(lines):
        for delimiter in ",;\t":
            headings = [heading(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if FILE_COLUMNS & set(headings) and FIELD_OF.keys() & set(headings):
                body = io.StringIO("\n".join(lines[start:]))
                reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    rows = [(start + reader.line_num, row) for row in reader if any(map(str.strip, row))]
                except csv.Error as error:
                    where = f"{path}, line {start + reader.line_num},"
                    raise InputError(f"{where} is not valid CSV ({error}); check the quotation marks") from error
                return [heading(cell) for cell in rows[0][1]], rows[1:]
    warn(f"{path} is ignored: no line of it has the headings `file` and one of `caption`, `bpm` or `key`")
    return [], []


def apply_csv(path: Path, entries: list[Entry], code_page: str | None) -> None:
    headings, rows = csv_rows(path, code_page)
    seen: dict[str, Fields] = {}
    for line, row in rows:
        where, cells = f"{path}, line {line},", list(zip(headings, row, strict=False))
        reference = next((cell for name, cell in cells if name in FILE_COLUMNS), "")
        if not (found := songs_named(reference, entries)):
            warn(f"{where} names {reference.strip() or 'no file'}, which is not among the songs")
            continue
        try:
            if len(found) > 1:
                raise InputError(ambiguous(where, reference, found))
            if any(cell.strip() for cell in row[len(headings) :]):
                raise InputError(f"{where} has more cells than headings; put text with commas in quotation marks")
            fields = known_fields(cells, path)
            if seen.setdefault(found[0].name, fields) != fields:
                raise InputError(f"{where} describes {reference} again, and differently; keep one row")
            found[0].fields |= fields
        except InputError as error:
            for entry in found:
                entry.problem = str(error)


def listed_in(path: Path, entries: list[Entry], code_page: str | None) -> list[Entry]:
    """The dataset JSON decides which songs count, and its values win."""
    content = parsed_json(path, code_page)
    content = {"samples": content} if isinstance(content, list) else content
    samples = content.get("samples") if isinstance(content, dict) else None
    if not isinstance(samples, list) or not samples or not all(isinstance(sample, dict) for sample in samples):
        raise InputError(f'{path} has no list of songs under "samples"; name the dataset JSON of the official app')
    shared = known_fields(content["metadata"].items(), path) if isinstance(content.get("metadata"), dict) else {}
    shared = {name: value for name, value in shared.items() if name in ("custom_tag", "tag_position")}
    by_place, chosen = {os.path.realpath(entry.path): entry for entry in entries}, {}
    for number, sample in enumerate(samples, 1):
        where, sample = f"{path}, song {number},", {heading(key): value for key, value in sample.items()}
        reference = plain_name(str(sample.get("audio_path") or sample.get("filename") or "")).replace("\0", "")
        place = Path(os.path.realpath(path.parent / reference.replace("\\", "/")))
        found = [by_place[str(place)]] if str(place) in by_place else songs_named(reference, entries)
        if os.path.isfile(place) and not any(same_content(place, one.path) for one in found):
            found = [Entry(place, plain_name(f"{place.parent.name}/{place.name}"))]
        entry = found[0] if len(found) == 1 else Entry(place, reference or f"song {number}")
        if len(found) > 1:
            entry.problem = ambiguous(where, reference, found)
        elif not found:
            entry.problem = f"{where} names {reference or 'no file'}, which is not among the songs; correct audio_path"
        elif entry.name in chosen:
            entry.problem = f"{where} names {reference} a second time; keep one"
        try:
            entry.fields |= shared | known_fields(sample.items(), path)
        except InputError as error:
            entry.problem = str(error)
        chosen[entry.name] = entry
    if others := [entry.name for entry in entries if entry.name not in chosen]:
        warn(f"{path} leaves out {listing(others)}")
    return list(chosen.values())


def read_song_folder(folder: Path, dataset_json: Path | None = None, code_page: str | None = None) -> list[Entry]:
    files = visible_files(folder)
    entries = [
        Entry(path, plain_name(path.relative_to(folder).as_posix()))
        for path in files
        if path.suffix.lower() in AUDIO_SUFFIXES
    ]
    by_start: dict[tuple[Path, str], list[Path]] = {}
    for path in files:
        by_start.setdefault((path.parent, folded(path.name).split(".")[0]), []).append(path)
    for entry in entries:
        try:
            beside = by_start[entry.path.parent, folded(entry.path.name).split(".")[0]]
            entry.fields = read_sidecars(entry.path, beside, code_page)
        except InputError as error:
            entry.problem = str(error)
    tables = [path for path in files if entries and path.parent == folder and path.suffix.lower() == ".csv"]
    for path in tables:
        apply_csv(path, entries, code_page)
    used = {folded(str(entry.path.with_suffix("")) + suffix) for entry in entries for suffix in SIDECARS}
    unused = [
        path.relative_to(folder).as_posix()
        for path in files
        if path.suffix.lower() in MEANT_FOR_US and path.name != MANIFEST_FILE
        if folded(str(path)) not in used and path not in (*tables, dataset_json)
    ]
    if entries and unused:
        warn(
            f"nothing reads {listing(unused)}. Beside song.wav go {', '.join('song' + one for one in SIDECARS)}; "
            "a dataset file needs --dataset-json"
        )
    return listed_in(dataset_json, entries, code_page) if dataset_json else entries
