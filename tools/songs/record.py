"""The one record that every form of description feeds, and the names that people give its fields."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...data import plain_name
from ...settings import InputError, inline, listing, warn
from .lyrics import quoted, read_lyrics, with_times_of
from .prompts import INSTRUMENTAL, read_value, read_values
from .unsung import without_markup

Fields = dict[str, str]
DRAFT = "draft"
TAGS = "tags"
SYNCED_TAG = "SYLT tag"
CAPTION_OR_LYRICS = "caption or lyrics"  # a field that is settled once all else about the song is known
LRC_SUFFIXES = (".lrc", ".elrc")
STYLE_FIELDS = ("caption", "prompt", "genre")
# A terminal's colours, and what is left where files were joined.
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\ufeff]")
SPELLINGS = {
    "caption": ["captions"],
    "prompt": ["description"],  # the caption, unless a song has one under that name
    "genre": ["genres"],
    "lyrics": ["lyric"],
    "bpm": ["tempo", "tempo (bpm)", "bpm (tempo)", "beats per minute"],
    "keyscale": ["key", "scale", "initial key", "musical key", "key signature"],
    "timesignature": ["signature", "sig", "time sig"],
    "language": ["lang", "languages", "vocal language"],
    "is_instrumental": ["instrumental"],
    "custom_tag": ["trigger", "trigger word"],
    "tag_position": [],
    "prompt_override": [],
    "repeat": ["repeats", "num repeats"],
}
# Music libraries write these beside the usual key, with another value.
SECOND_CHOICES = ("captions", "description", "genres", "languages", "keysignature")
FILE_HEADINGS = ("file", "filename", "audiopath", "audiofile", "filepath", "path", "audio")
# These say nothing that could be used: the length is measured.
BOOKKEEPING = (*FILE_HEADINGS, "duration", "id", "labeled")


def heading(text: str) -> str:
    """So that `Key scale`, `key_scale` and `keyScale` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).lower())


FIELD_OF = {heading(spelling): name for name, others in SPELLINGS.items() for spelling in [name, *others]}


def folded(name: str) -> str:
    return plain_name(name).casefold()


class Notes:
    """Warnings, each said once with all the files that it concerns."""

    def __init__(self) -> None:
        self.files_of: dict[str, list[str]] = defaultdict(list)

    def add(self, file: str, message: str) -> None:
        self.files_of[message].append(file)

    def tell(self) -> None:
        for message, files in self.files_of.items():
            warn(f"{listing(dict.fromkeys(files))}: {inline(message)}")


@dataclass
class Origin:
    """A file that is being read."""

    name: str
    notes: Notes

    def note(self, message: str) -> None:
        self.notes.add(self.name, message)


def meaning(name: str, text: str) -> Any:
    """For comparing: `Am` and `A minor` are one value."""
    try:
        return read_value(name, text)
    except ValueError:
        return text


def is_same(name: str, first: str, second: str) -> bool:
    """Of two values as they were given, so lyrics may still have their stamps."""
    if name == "lyrics":
        first = read_lyrics(first).text
        second = read_lyrics(second).text
    return first == second or meaning(name, first) == meaning(name, second)


def tidied(name: str, value: object) -> str:
    text = str(value)
    if name in STYLE_FIELDS:
        text = without_markup(text)
    text = INVISIBLE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    return plain_name("\n".join(line.rstrip() for line in text.strip().splitlines()))


def known_fields(pairs: Iterable[tuple[str, Any]], origin: Origin) -> Fields:
    """The values under our names, without those that say nothing. Any other key is named."""
    fields: Fields = {}
    for key, value in sorted(pairs, key=lambda pair: heading(pair[0]) in SECOND_CHOICES):
        name = FIELD_OF.get(heading(key))
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = ("\n" if name == "lyrics" else ", ").join(value)
        is_empty = value is None or (isinstance(value, str) and not value.strip())
        if is_empty or heading(key) in BOOKKEEPING:
            continue
        if not name:
            origin.note(f"{key.strip()[:40]!r} is not a known key and is left out")
            continue
        if name in fields and heading(key) in SECOND_CHOICES:
            origin.note(f"{key.strip()!r} is left out, since another key gives the {name}")
            continue
        if isinstance(value, dict | list):
            raise InputError(f"{origin.name}: {key} is neither text nor a number; correct it")
        text = tidied(name, value)
        switches_off = value is False and name not in ("lyrics", "is_instrumental")
        if switches_off or meaning(name, text) is None:
            continue
        if name in fields and not is_same(name, fields[name], text):
            raise InputError(f"{origin.name} gives two values for {name}, {quoted([fields[name], text])}; keep one")
        fields[name] = text
    return fields


@dataclass
class Entry:
    """A song and all that describes it."""

    path: Path
    name: str  # its path within the folder, with forward slashes
    fields: Fields = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # where each field came from
    problem: str | None = None
    timed_lyrics: list[tuple[float, str]] = field(default_factory=list)  # seconds and line, if the lyrics have times
    lyric_remarks: list[str] = field(default_factory=list)

    def take_lyrics(self, given: str, source: str) -> Fields:
        """Keeps their times and remarks. Returns the words as they are sung, and the language of their header."""
        try:
            lyrics = read_lyrics(given, source.lower().endswith(LRC_SUFFIXES), is_tag=source in (TAGS, SYNCED_TAG))
        except InputError as error:
            self.problem = f"in {source}, {error}"
            return {}
        fields = {"lyrics": lyrics.text, "language": lyrics.language}
        fields = {name: text for name, text in fields.items() if meaning(name, text) is not None}
        if "lyrics" in fields:
            self.timed_lyrics = lyrics.timed or with_times_of(self.timed_lyrics, lyrics.text)
            self.lyric_remarks = lyrics.remarks
        return fields

    def note_lyrics(self, notes: Notes) -> None:
        for remark in self.lyric_remarks:
            notes.add(self.name, f"in the lyrics of {self.sources['lyrics']}, {remark}")

    def take(self, fields: Fields, source: str, notes: Notes) -> None:
        """Overrides what was taken before, and names what is lost by that."""
        if "lyrics" in fields:
            others = {name: text for name, text in fields.items() if name != "lyrics"}
            fields = self.take_lyrics(fields["lyrics"], source) | others
        for name, text in fields.items():
            earlier = self.sources.get(name, DRAFT)
            if earlier != DRAFT and meaning(name, self.fields[name]) != meaning(name, text):
                notes.add(self.name, f"{source} overrides the {name} of {earlier}")
            self.fields[name] = text
            self.sources[name] = source

    def drop(self, name: str) -> None:
        del self.fields[name]
        del self.sources[name]
        if name == "lyrics":
            self.timed_lyrics = []
            self.lyric_remarks = []

    @property
    def has_lyrics(self) -> bool:
        values, _ = read_values({"lyrics": self.fields.get("lyrics")})
        return values.get("lyrics", INSTRUMENTAL) != INSTRUMENTAL

    @property
    def is_marked_instrumental(self) -> bool:
        return meaning("is_instrumental", self.fields.get("is_instrumental", "")) is True
