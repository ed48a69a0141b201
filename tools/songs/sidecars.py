"""A song folder: its songs, and what describes each.

The order of precedence, weakest first: a draft, subtitles, the audio file's tags, a folder of lyrics, the files of
SIDECARS in their order, the tables, the dataset JSON.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ...data import AUDIO_SUFFIXES, plain_name
from ...settings import INFO_FILE, InputError, listing
from .forms import read_keyed, read_plain, read_song_txt
from .lists import DatasetFile, apply_tables, is_table
from .lyrics import quoted
from .lyrics_folders import is_lyrics_folder, lyrics_by_song
from .record import (
    CAPTION_OR_LYRICS,
    DRAFT,
    LRC_SUFFIXES,
    SYNCED_TAG,
    TAGS,
    Entry,
    Fields,
    Notes,
    Origin,
    folded,
    known_fields,
)
from .tags import read_synced_lyrics, read_tags
from .typed_text import read_typed, read_typed_json
from .unread import name_unread

DRAFT_SUFFIX = ".draft.txt"
HIDDEN_FOLDER = re.compile(r"\.\w\S*|__MACOSX")  # a program's, where `.38 Special` is a band's
SUBTITLES = (".vtt", ".srt", ".elrc")
# Each with the field that it holds, or None where the content tells.
SIDECARS = {
    ".lrc": "lyrics",
    "_prompt.txt": "caption",  # ACE-Step v1
    "_lyrics.txt": "lyrics",
    ".lyrics": "lyrics",  # SimpleTuner
    ".caption.txt": "caption",
    ".txt": None,
    ".lyrics.txt": "lyrics",
    ".json": None,
}


def visible_files(folder: Path) -> list[Path]:
    """Through links too, each folder once, without runs' previews and the `._song.wav` that macOS leaves on disks."""
    files: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        is_run = bool(seen) and INFO_FILE in names
        if real in seen or is_run:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not HIDDEN_FOLDER.fullmatch(name))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith("._")]
    return files


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


class Neighbours:
    """The files of one folder, by name in any letter case."""

    def __init__(self, folder: Path) -> None:
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        files = [Path(folder, name) for name in sorted(os.listdir(folder))]
        for path in files:
            self.by_name[folded(path.name)].append(path)
        self.song_stems = {folded(path.stem) for path in files if is_audio(path)}
        self.is_simpletuners = any(stem + ".lyrics" in self.by_name for stem in self.song_stems)

    def beside(self, song: Path, suffix: str) -> Path | None:
        name = folded(song.stem + suffix)
        owner = name.rpartition(".")[0]
        if owner != folded(song.stem) and owner in self.song_stems:  # a_lyrics.txt belongs to a_lyrics.wav
            return None
        found = [path for path in self.by_name.get(name, []) if not path.is_dir()]
        found = [path for path in found if path.name.startswith(song.stem)] or found
        if len(found) > 1:
            raise InputError(f"{listing(path.name for path in found)} differ only in letter case; keep one")
        return found[0] if found else None

    def plain_txt_field(self, song: Path, text: str) -> str | None:
        """What a plain `song.txt` holds, if the files beside it tell. SimpleTuner keeps the caption there."""
        if self.beside(song, ".caption.txt") or self.beside(song, "_prompt.txt"):
            return "lyrics"
        is_one_line = "\n" not in text.strip()
        # Its instrumentals have no `song.lyrics` to tell by.
        if self.beside(song, ".lyrics") or (self.is_simpletuners and is_one_line):
            return "caption"
        return None


@contextlib.contextmanager
def left_out_if_bad(entry: Entry) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        entry.problem = entry.problem or str(error)


class SongReader:
    """Reads what lies in and beside each song."""

    def __init__(self, code_page: str | None, notes: Notes, lyrics_elsewhere: dict[Path, list[Path]]) -> None:
        self.code_page = code_page
        self.notes = notes
        self.lyrics_elsewhere = lyrics_elsewhere
        self.neighbours: dict[Path, Neighbours] = {}
        self.used: set[Path] = set()

    def describe(self, entry: Entry) -> None:
        folder = entry.path.parent
        if folder not in self.neighbours:
            self.neighbours[folder] = Neighbours(folder)
        self.take_sidecar(entry, DRAFT_SUFFIX, DRAFT)
        for suffix in SUBTITLES:
            self.take_sidecar(entry, suffix, f"*{suffix}")
        with left_out_if_bad(entry):
            origin = Origin(entry.name, self.notes)
            entry.take(read_synced_lyrics(entry.path, origin), SYNCED_TAG, self.notes)
            entry.take(read_tags(entry.path, origin), TAGS, self.notes)
        for path in self.lyrics_elsewhere.get(entry.path, []):
            self.take_lyrics_file(entry, path)
        for suffix in SIDECARS:
            self.take_sidecar(entry, suffix, f"*{suffix}")

    def take_lyrics_file(self, entry: Entry, path: Path) -> None:
        self.used.add(path)
        source = plain_name(f"{path.parent.name}/{path.name}")
        with left_out_if_bad(entry):
            fields = read_plain(read_typed(path, self.code_page), "lyrics", Origin(source, self.notes))
            entry.take(fields, source, self.notes)

    def take_sidecar(self, entry: Entry, suffix: str, source: str) -> None:
        with left_out_if_bad(entry):
            if path := self.neighbours[entry.path.parent].beside(entry.path, suffix):
                self.used.add(path)
                entry.take(self.read_sidecar(entry, path, suffix), source, self.notes)

    def read_sidecar(self, entry: Entry, path: Path, suffix: str) -> Fields:
        origin = Origin(plain_name(Path(entry.name).with_name(path.name).as_posix()), self.notes)
        if suffix == ".json":
            content = read_typed_json(path, self.code_page)
            if not isinstance(content, dict):
                raise InputError(f"{path} should hold a JSON object, in curly brackets; correct it")
            return known_fields(content.items(), origin)
        text = read_typed(path, self.code_page)
        if suffix == DRAFT_SUFFIX:
            return read_keyed(text, origin)
        if field := SIDECARS.get(suffix, "lyrics"):
            return read_plain(text, field, origin)
        return read_song_txt(text, self.neighbours[path.parent].plain_txt_field(entry.path, text), origin)


def settle_caption(entry: Entry, notes: Notes) -> None:
    """A `prompt` or `description` may be anything, such as a video's blurb, so any caption outranks it."""
    if "prompt" not in entry.fields:
        return
    source = entry.sources["prompt"]
    text = entry.fields["prompt"]
    lines = [line for line in text.split("\n") if line]
    what = f"the `prompt` or `description` of {source}"
    if entry.fields.setdefault("caption", text) != text:
        notes.add(entry.name, f"it has a caption, so {what} is left out: {quoted(lines)}")
    elif len(lines) > 2:
        notes.add(entry.name, f"{what} is its caption: {quoted(lines)}. If that is no style, give it a `caption`")
    entry.sources.setdefault("caption", source)
    entry.drop("prompt")


def settle_list_of_styles(entry: Entry, notes: Notes) -> None:
    """A `song.txt` that is one line of phrases is the caption, unless the song has one."""
    if CAPTION_OR_LYRICS not in entry.fields:
        return
    text = entry.fields[CAPTION_OR_LYRICS]
    source = entry.sources[CAPTION_OR_LYRICS]
    entry.drop(CAPTION_OR_LYRICS)
    if "caption" in entry.fields and entry.sources.get("lyrics", DRAFT) != DRAFT:
        outcome = "left out"
    else:
        field = "lyrics" if "caption" in entry.fields else "caption"
        entry.take({field: text}, source, notes)
        outcome = f"read as the {field}"
    notes.add(entry.name, f"its .txt, one line of phrases, is {outcome}; start it `caption:` or `lyrics:` to be sure")


def settle_instrumental(entry: Entry, notes: Notes) -> None:
    """A person's `is_instrumental` outranks lyrics that came with the file or were drafted, but not typed ones."""
    source = entry.sources.get("lyrics", "")
    if entry.is_marked_instrumental and entry.has_lyrics:
        if source not in (DRAFT, TAGS, SYNCED_TAG) and not source.lower().endswith(LRC_SUFFIXES + SUBTITLES):
            notes.add(entry.name, "it is marked as instrumental but has lyrics; the lyrics are used")
            return
        entry.drop("lyrics")
        if source != DRAFT:
            notes.add(entry.name, f"it is marked as instrumental, so the lyrics of {source} are left out")
    if not entry.has_lyrics and entry.sources.get("language") == DRAFT:
        entry.drop("language")


def files_in_lyrics_folders_beside(folder: Path) -> list[Path]:
    """The folder that was named may be the audio's alone, as `album/mp3` is beside `album/lyrics`."""
    try:
        siblings = sorted(path for path in folder.parent.iterdir() if is_lyrics_folder(path) and path != folder)
    except OSError:
        return []
    return [path for sibling in siblings for path in visible_files(sibling)]


def read_songs(
    folder: Path, dataset: DatasetFile | None, code_page: str | None, reads_cue_sheets: bool = False
) -> list[Entry]:
    """With `reads_cue_sheets` the caller reads those, so they are not named as unread."""
    files = visible_files(folder)
    entries = [Entry(path, plain_name(path.relative_to(folder).as_posix())) for path in files if is_audio(path)]
    notes = Notes()
    reader = SongReader(code_page, notes, lyrics_by_song(files + files_in_lyrics_folders_beside(folder), entries))
    for entry in entries:
        reader.describe(entry)
    if entries:
        unread = [path for path in files if not is_audio(path) and path not in reader.used]
        if dataset:
            unread = [path for path in unread if os.path.realpath(path) != os.path.realpath(dataset.path)]
        if reads_cue_sheets:
            unread = [path for path in unread if path.suffix.lower() != ".cue"]
        apply_tables([path for path in unread if is_table(path)], folder, entries, notes, code_page)
        name_unread([path for path in unread if not is_table(path)], folder)
    if dataset:
        entries = dataset.choose(entries, folder, notes, reader.describe)
    for entry in entries:
        settle_caption(entry, notes)
        settle_list_of_styles(entry, notes)
        settle_instrumental(entry, notes)
        entry.note_lyrics(notes)
    notes.tell()
    return entries


def read_song_folder(folder: Path, dataset_json: Path | None = None, code_page: str | None = None) -> list[Entry]:
    return read_songs(folder, DatasetFile(dataset_json, code_page) if dataset_json else None, code_page)


def lyrics_in_file(path: Path, code_page: str | None) -> Fields:
    """The lyrics of one file, and their language if it gives one, as if it lay beside a song."""
    entry = Entry(path, plain_name(str(path)))
    notes = Notes()
    fields = read_song_txt(read_typed(path, code_page), "lyrics", Origin(entry.name, notes))
    entry.take(fields, plain_name(path.name), notes)
    if entry.problem:
        raise InputError(entry.problem)
    entry.note_lyrics(notes)
    notes.tell()
    return {name: entry.fields[name] for name in ("lyrics", "language") if name in entry.fields}
