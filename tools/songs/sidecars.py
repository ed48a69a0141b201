"""What describes each song of a folder.

The order of precedence, weakest first: a draft, subtitles, the audio file's tags, a folder of lyrics, the files of
SIDECARS in their order, the tables, the dataset JSON.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...data import AUDIO_SUFFIXES, normalize_name
from ...runtime import InputError, listing
from .forms import is_one_paragraph, read_form, read_keyed
from .lists import DatasetFile, apply_tables, is_table
from .lyrics import quoted
from .record import DRAFT, TAGS, Entry, Fields, Notes, Origin, folded, known_fields, meaning, tidied
from .song_folder import FolderFiles, files_in, in_lyrics_folders, name_unread
from .tags import take_tags
from .typed_text import read_typed, read_typed_json

DRAFT_SUFFIX = ".draft.txt"
SUBTITLES = (".vtt", ".srt", ".ttml", ".elrc")
WITH_A_LANGUAGE = re.compile(r"(.+)\.[a-z]{2,3}(?:-\w+)*\.(?:vtt|srt|ttml|e?lrc)")  # as downloaders name them
# Each with the field that it holds, unless its form says otherwise.
SIDECARS = {
    ".lrc": "lyrics",
    **dict.fromkeys([".caption", ".prompt.txt", "-caption.txt", "_caption.txt", "_prompt.txt"], "caption"),
    **dict.fromkeys(["-lyrics.txt", "_lyrics.txt", ".lyrics"], "lyrics"),
    ".caption.txt": "caption",
    ".txt": "lyrics",
    ".lyrics.txt": "lyrics",
    ".json": "",
}
PARAGRAPH = "paragraph"  # of a `song.txt`: a field that is settled once all else about the song is known


class Reading(NamedTuple):
    """How a song is to be read."""

    dataset: DatasetFile | None
    code_page: str | None


class Neighbours:
    """The files of one folder, by name in any letter case."""

    def __init__(self, folder: Path) -> None:
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.subtitles: dict[str, list[Path]] = defaultdict(list)  # those with a language, by their song's stem
        files = [path for path in sorted(folder.iterdir()) if not path.is_dir()]
        self.song_stems = {folded(path.stem) for path in files if path.suffix.lower() in AUDIO_SUFFIXES}
        for path in files:
            self.by_name[folded(path.name)].append(path)
            match = WITH_A_LANGUAGE.fullmatch(folded(path.name))
            if match and folded(path.stem) not in self.song_stems:
                self.subtitles[match[1]].append(path)

    def beside(self, song: Path, suffix: str) -> Path | None:
        name = folded(song.stem + suffix)
        owner = name.rpartition(".")[0]
        if owner != folded(song.stem) and owner in self.song_stems:  # a_lyrics.txt belongs to a_lyrics.wav
            return None
        found = self.by_name.get(name, [])
        found = [path for path in found if path.name.startswith(song.stem)] or found
        if len(found) > 1:
            raise InputError(f"{listing(path.name for path in found)} differ only in letter case; keep one")
        return found[0] if found else None


class SongReader:
    """Reads what lies in and beside each song."""

    def __init__(self, reading_of: Callable[[Path], Reading], lyrics_elsewhere: dict[Path, list[Path]]) -> None:
        self.reading_of = reading_of
        self.lyrics_elsewhere = lyrics_elsewhere
        self.notes = Notes()
        self.neighbours: dict[Path, Neighbours] = {}
        self.used: set[Path] = set()

    def describe(self, entry: Entry) -> None:
        if entry.path.parent not in self.neighbours:
            self.neighbours[entry.path.parent] = Neighbours(entry.path.parent)
        self.take_sidecar(entry, DRAFT_SUFFIX, DRAFT)
        self.take_downloaded_subtitles(entry)
        for suffix in SUBTITLES:
            self.take_sidecar(entry, suffix, f"*{suffix}")
        with entry.left_out_if_bad():
            take_tags(entry, self.reading_of(entry.path).code_page, self.notes)
        for path in self.lyrics_elsewhere.get(entry.path, []):
            self.take(entry, path, ".lyrics.txt", normalize_name(f"{path.parent.name}/{path.name}"))
        for suffix in SIDECARS:
            self.take_sidecar(entry, suffix, f"*{suffix}")

    def take_downloaded_subtitles(self, entry: Entry) -> None:
        """yt-dlp marks the language that is sung with -orig. Any other of several may be a translation."""
        paths = self.neighbours[entry.path.parent].subtitles.get(folded(entry.path.stem), [])
        self.used.update(paths)
        paths = [path for path in paths if path.stem.endswith("-orig")] or paths
        if len({folded(path.stem) for path in paths}) > 1:
            names = listing(path.name for path in paths)
            entry.unreadable["lyrics"] = InputError(
                f"it has subtitles in several languages, {names}; keep the sung one"
            )
        elif paths:
            self.take(entry, paths[0], ".lrc", "*" + normalize_name("".join(paths[0].suffixes[-2:])))

    def take_sidecar(self, entry: Entry, suffix: str, source: str) -> None:
        with entry.left_out_if_bad():
            if path := self.neighbours[entry.path.parent].beside(entry.path, suffix):
                self.take(entry, path, suffix, source)

    def take(self, entry: Entry, path: Path, suffix: str, source: str) -> None:
        self.used.add(path)
        with entry.left_out_if_bad():
            entry.take(self.read(entry, path, suffix), source, self.notes)

    def read(self, entry: Entry, path: Path, suffix: str) -> Fields:
        origin = Origin(normalize_name(Path(entry.name).with_name(path.name).as_posix()), self.notes)
        code_page = self.reading_of(entry.path).code_page
        if suffix == ".json":
            content = read_typed_json(path, code_page)
            if not isinstance(content, dict):
                raise InputError(f"{path} should hold a JSON object, in curly brackets; correct it")
            return known_fields(content.items(), origin)
        text = read_typed(path, code_page)
        if suffix == DRAFT_SUFFIX:
            return read_keyed(text, origin)
        field = SIDECARS.get(suffix, "lyrics")
        if suffix == ".txt" and not entry.has_own("caption"):
            if self.neighbours[path.parent].beside(entry.path, ".lyrics"):  # SimpleTuner's layout
                field = "caption"
            elif is_one_paragraph(text):
                return {PARAGRAPH: tidied("caption", text)} if meaning("caption", text) else {}
        return read_form(text, field, origin, may_have_keys=suffix == ".txt")


def settle_caption(entry: Entry, notes: Notes) -> None:
    """A `prompt` or `description` may be anything, such as a video's blurb, so any caption of the user's outranks it.

    A `song.txt` of one paragraph is the caption too, or the lyrics of a song that has a caption.
    """
    for name in ("prompt", PARAGRAPH):
        if name not in entry.fields:
            continue
        text = entry.fields[name]
        source = entry.sources[name]
        entry.drop(name)
        if not entry.has_own("caption"):
            entry.take({"caption": text}, source, notes)
        elif name == PARAGRAPH and not entry.has_own("lyrics"):
            entry.take({"lyrics": text}, source, notes)
            notes.add(entry.name, "it has a caption, so the one line of its .txt file is read as its lyrics")
        elif text != entry.fields["caption"]:
            notes.add(entry.name, f"it has a caption, so the {name} of {source} is left out: {quoted([text])}")


def settle_instrumental(entry: Entry, notes: Notes) -> None:
    """A person's `is_instrumental` outranks lyrics that came with the file or were drafted, but not typed ones."""
    source = entry.sources.get("lyrics", "")
    if entry.is_marked_instrumental:
        entry.unreadable.pop("lyrics", None)
    if entry.is_marked_instrumental and entry.has_lyrics:
        if source not in (DRAFT, TAGS) and not source.lower().endswith((".lrc", *SUBTITLES)):
            notes.add(entry.name, "it is marked as instrumental but has lyrics; the lyrics are used")
            return
        entry.drop("lyrics")
        if source != DRAFT:
            notes.add(entry.name, f"it is marked as instrumental, so the lyrics of {source} are left out")
    if not entry.has_lyrics and entry.sources.get("language") == DRAFT:
        entry.drop("language")


def settle(entry: Entry, notes: Notes) -> None:
    with entry.left_out_if_bad():
        settle_caption(entry, notes)
        settle_instrumental(entry, notes)
        if "lyrics" in entry.unreadable:
            raise entry.unreadable["lyrics"]
        if "genre" in entry.unreadable and "caption" not in entry.fields:
            raise entry.unreadable["genre"]
    for remark in entry.lyric_remarks:
        notes.add(entry.name, remark)


def read_songs(folder: Path, files: FolderFiles, reading_of: Callable[[Path], Reading]) -> list[Entry]:
    """`reading_of` is asked for each song and table, since albums within the folder may be read in their own ways."""
    entries = [Entry(path, normalize_name(path.relative_to(folder).as_posix())) for path in files.songs]
    reader = SongReader(reading_of, in_lyrics_folders(folder, files.others, entries))
    songs_of: dict[DatasetFile | None, list[Entry]] = {} if entries else {reading_of(folder).dataset: []}
    for entry in entries:
        reader.describe(entry)
        songs_of.setdefault(reading_of(entry.path).dataset, []).append(entry)
    if entries:
        lists = {os.path.realpath(dataset.path) for dataset in songs_of if dataset}
        unread = [path for path in files.others if path not in reader.used and os.path.realpath(path) not in lists]
        tables = {path: reading_of(path).code_page for path in unread if is_table(path)}
        apply_tables(tables, folder, entries, reader.notes)
        name_unread([path for path in unread if path not in tables and path.suffix.lower() != ".cue"], folder)
    chosen = []
    for dataset, songs in songs_of.items():
        chosen += dataset.choose(songs, folder, reader.notes, reader.describe) if dataset else songs
    for entry in chosen:
        settle(entry, reader.notes)
    reader.notes.tell()
    return chosen


def read_song_folder(folder: Path, dataset_json: Path | None = None, code_page: str | None = None) -> list[Entry]:
    reading = Reading(DatasetFile(dataset_json, code_page) if dataset_json else None, code_page)
    return read_songs(folder, files_in(folder), lambda path: reading)


def lyrics_in_file(path: Path, code_page: str | None) -> Fields:
    """The lyrics of one file, and their language if it gives one, as if it lay beside a song."""
    entry = Entry(path, normalize_name(str(path)))
    notes = Notes()
    fields = read_form(read_typed(path, code_page), "lyrics", Origin(entry.name, notes), may_have_keys=True)
    entry.take(fields, normalize_name(path.name), notes)
    for remark in entry.lyric_remarks:
        notes.add(entry.name, remark)
    notes.tell()
    return {name: entry.fields[name] for name in ("lyrics", "language") if name in entry.fields}
