"""Where a song's description is read from. SOURCES is the one table of them, and docs/songs.md shows it."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...data import AUDIO_SUFFIXES, normalize_name
from ...runtime import InputError, listing
from .draft_file import DRAFT_SUFFIX, guesses_and_edits
from .fields import Fields, Notes, Reading, TextFile, field_of, folded, known_fields, meaning, tidied
from .folder import in_lyrics_folders
from .forms import is_one_paragraph, read_form
from .song import Song
from .tags import read_tags
from .typed_text import read_typed, read_typed_json

SUBTITLES = (".vtt", ".srt", ".ttml", ".elrc")
TYPED_SUFFIXES = (".txt", ".lyrics")
WITH_A_LANGUAGE = re.compile(r"(.+)\.[a-z]{2,3}(?:-\w+)*\.(?:vtt|srt|ttml|e?lrc)")  # as downloaders name them
PARAGRAPH = "paragraph"  # the field of a `song.txt` of one paragraph, which `resolve` makes a caption or lyrics


class Author(Enum):
    """Who wrote a value, which decides how far it is trusted."""

    DRAFT = "`describe`"
    TAGGER = "a tagger or a downloader"
    USER = "you"


class Layer(NamedTuple):
    author: Author
    reading: Reading


class Neighbours:
    """The files of one folder, by name in any letter case."""

    def __init__(self, folder: Path) -> None:
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.subtitles: dict[str, list[Path]] = defaultdict(list)  # those with a language, by their song's stem
        files = self.files = [path for path in sorted(folder.iterdir()) if not path.is_dir()]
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


class SongFiles:
    """The text files of one command's songs. Each method that takes a song reads one source for it."""

    def __init__(self, folder: Path, others: list[Path], songs: list[Song], notes: Notes) -> None:
        """others: the files in the folder that are no songs."""
        self.notes = notes
        self.neighbours = functools.cache(Neighbours)
        self.split_draft = functools.cache(self.read_draft)
        self.in_lyrics_folders = in_lyrics_folders(folder, others, songs, notes)
        self.in_tables: dict[Song, list[Reading]] = {}
        self.in_dataset: dict[Song, Reading] = {}
        self.used: set[Path] = set()

    def text_file(self, song: Song, path: Path) -> TextFile:
        self.used.add(path)
        return TextFile(normalize_name(PurePosixPath(song.name).with_name(path.name).as_posix()), self.notes)

    def read(self, song: Song, path: Path, field: str, label: str) -> Reading:
        """field: what the file holds, unless its form says otherwise."""
        file = self.text_file(song, path)
        if path.suffix.lower() != ".json":
            fields = read_form(read_typed(path, song.flags.encoding), field, file)
            return Reading(label, fields, is_lrc=path.suffix.lower().endswith("lrc"))
        content = read_typed_json(path, song.flags.encoding)
        if isinstance(content, list) and len(content) == 1:  # as an API answers
            content = content[0]
        if not isinstance(content, dict):
            raise InputError(f"{path} should hold a JSON object, in curly brackets; correct it")
        return Reading(label, known_fields(content.items(), file))

    def beside(self, song: Song, field: str, suffixes: Iterable[str]) -> Iterator[Reading]:
        for suffix in suffixes:
            if path := self.neighbours(song.path.parent).beside(song.path, suffix):
                yield self.read(song, path, field, f"*{suffix}")

    def read_draft(self, song: Song) -> tuple[Fields, Fields]:
        path = self.neighbours(song.path.parent).beside(song.path, DRAFT_SUFFIX)
        return (
            guesses_and_edits(read_typed(path, song.flags.encoding), self.text_file(song, path)) if path else ({}, {})
        )

    def draft(self, song: Song) -> Iterator[Reading]:
        yield Reading("draft", self.split_draft(song)[0])

    def draft_edits(self, song: Song) -> Iterator[Reading]:
        yield Reading("edited draft", self.split_draft(song)[1])

    def subtitles(self, song: Song) -> Iterator[Reading]:
        """yt-dlp marks the language that is sung with -orig. Any other of several may be a translation."""
        paths = self.neighbours(song.path.parent).subtitles.get(folded(song.path.stem), [])
        self.used.update(paths)
        paths = [path for path in paths if path.stem.endswith("-orig")] or paths
        if len({folded(path.stem) for path in paths}) > 1:
            names = listing(path.name for path in paths)
            error = InputError(f"it has subtitles in several languages, {names}; keep the sung one")
            yield Reading("subtitles", {}, {"lyrics": error})
        elif paths:
            yield self.read(song, paths[0], "lyrics", "*" + normalize_name("".join(paths[0].suffixes[-2:])))
        yield from self.beside(song, "lyrics", SUBTITLES)

    def tags(self, song: Song) -> Iterator[Reading]:
        return read_tags(song, self.notes)

    def lyrics_folder(self, song: Song, is_typed: bool) -> Iterator[Reading]:
        for path in self.in_lyrics_folders.get(song, []):
            if (path.suffix.lower() in TYPED_SUFFIXES) == is_typed:
                yield self.read(song, path, "lyrics", normalize_name(f"{path.parent.name}/{path.name}"))

    def timed_files(self, song: Song) -> Iterator[Reading]:
        yield from self.lyrics_folder(song, is_typed=False)
        yield from self.beside(song, "lyrics", [".lrc"])

    def typed_in_lyrics_folder(self, song: Song) -> Iterator[Reading]:
        return self.lyrics_folder(song, is_typed=True)

    def named_after_a_field(self, song: Song) -> Iterator[Reading]:
        """A folder that holds just one song needs no song's name in those of its files."""
        neighbours = self.neighbours(song.path.parent)
        if neighbours.song_stems - {folded(song.path.stem)}:
            return
        for path in neighbours.files:
            field = "" if folded(path.name) == "metadata.json" else field_of(path.stem)
            is_text = path.suffix.lower() in (".txt", ".lrc", *SUBTITLES) or field == ""
            if field is not None and is_text and folded(path.stem) != folded(song.path.stem):
                yield self.read(song, path, field, normalize_name(path.name))

    def other_tools_files(self, song: Song) -> Iterator[Reading]:
        captions = [".caption", ".prompt.txt", "-caption.txt", "_caption.txt", "_prompt.txt"]
        yield from self.beside(song, "caption", captions)
        yield from self.beside(song, "lyrics", ["-lyrics.txt", "_lyrics.txt", ".lyrics"])

    def caption_file(self, song: Song) -> Iterator[Reading]:
        return self.beside(song, "caption", [".caption.txt"])

    def plain_text_file(self, song: Song) -> Iterator[Reading]:
        neighbours = self.neighbours(song.path.parent)
        path = neighbours.beside(song.path, ".txt")
        if not path:
            return
        file = self.text_file(song, path)
        text = read_typed(path, song.flags.encoding)
        if neighbours.beside(song.path, ".lyrics"):  # SimpleTuner's layout
            yield Reading("*.txt", read_form(text, "caption", file, may_have_keys=True))
        elif not is_one_paragraph(text):
            yield Reading("*.txt", read_form(text, "lyrics", file, may_have_keys=True))
        elif meaning("caption", text):
            yield Reading("*.txt", {PARAGRAPH: tidied("caption", text)})

    def lyrics_file(self, song: Song) -> Iterator[Reading]:
        return self.beside(song, "lyrics", [".lyrics.txt"])

    def json_file(self, song: Song) -> Iterator[Reading]:
        return self.beside(song, "", [".json"])

    def lists(self, song: Song) -> Iterator[Reading]:
        yield from self.in_tables.get(song, [])
        if song in self.in_dataset:
            yield self.in_dataset[song]


class Source(NamedTuple):
    name: str  # as the manual has it
    author: Author
    read: Callable[[SongFiles, Song], Iterable[Reading]]


# Weakest first: the last source that gives a field wins.
SOURCES = [
    Source("`song.draft.txt`", Author.DRAFT, SongFiles.draft),
    Source("`song.en.vtt`, `song.vtt`, and likewise `.srt`, `.ttml`, `.elrc`", Author.TAGGER, SongFiles.subtitles),
    Source("the audio file's tags", Author.TAGGER, SongFiles.tags),
    Source("what you changed in `song.draft.txt`", Author.USER, SongFiles.draft_edits),
    Source("`lyrics/song.lrc`, `song.lrc`", Author.TAGGER, SongFiles.timed_files),
    Source("`lyrics/song.txt`", Author.USER, SongFiles.typed_in_lyrics_folder),
    Source("`caption.txt`, `lyrics.txt`, `metadata.json`", Author.USER, SongFiles.named_after_a_field),
    Source(
        "`song_caption.txt`, `song_prompt.txt`, `song_lyrics.txt`, `song.lyrics`",
        Author.USER,
        SongFiles.other_tools_files,
    ),
    Source("`song.caption.txt`", Author.USER, SongFiles.caption_file),
    Source("`song.txt`", Author.USER, SongFiles.plain_text_file),
    Source("`song.lyrics.txt`", Author.USER, SongFiles.lyrics_file),
    Source("`song.json`", Author.USER, SongFiles.json_file),
    Source("any `.csv` or `.tsv`, `metadata.jsonl`, then `--dataset-json`", Author.USER, SongFiles.lists),
]


def read_layers(files: SongFiles, song: Song) -> list[Layer]:
    """Return what each source says of a song, weakest first. A source that cannot be read leaves the song out."""
    layers = []
    for source in SOURCES:
        with song.left_out_if_bad():
            layers += [Layer(source.author, reading) for reading in source.read(files, song)]
    return layers
