"""The one record that every form of description feeds, and the names that people give its fields."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...console import InputError, inline, listing, warn
from ...song_files import plain_name
from .lyrics import split_language, without_stamps
from .prompts import INSTRUMENTAL, read_value

Fields = dict[str, str]
DRAFT = "draft"
SPELLINGS = {
    "caption": ["captions"],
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
SECOND_CHOICES = ("captions", "genres", "languages", "keysignature")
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


def tidied(value: object) -> str:
    return plain_name("\n".join(line.rstrip() for line in str(value).strip().splitlines()))


def known_fields(pairs: Iterable[tuple[str, Any]], origin: Origin) -> Fields:
    """The values under our names, without those that say nothing. Any other key is named."""
    fields: Fields = {}
    header_language = ""
    for key, value in sorted(pairs, key=lambda pair: heading(pair[0]) in SECOND_CHOICES):
        name = FIELD_OF.get(heading(key))
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = ("\n" if name == "lyrics" else ", ").join(value)
        if value is None or not str(value).strip() or heading(key) in BOOKKEEPING:
            continue
        if not name:
            origin.note(f"{key.strip()[:40]!r} is not a known key and is left out")
            continue
        if name in fields and heading(key) in SECOND_CHOICES:
            origin.note(f"{key.strip()!r} is left out, since another key gives the {name}")
            continue
        if isinstance(value, dict | list):
            raise InputError(f"{origin.name}: {key} is neither text nor a number; correct it")
        text = tidied(value)
        if name == "lyrics":
            header_language, text = split_language(text)
            text = without_stamps(text)
        if meaning(name, text) is None:
            continue
        if meaning(name, fields.setdefault(name, text)) != meaning(name, text):
            raise InputError(f"{origin.name} gives two values for {name}, {fields[name]!r} and {text!r}; keep one")
    if meaning("language", header_language):
        fields.setdefault("language", header_language)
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

    def take(self, fields: Fields, source: str, notes: Notes) -> None:
        """Overrides what was taken before, and names what is lost by that."""
        for name, text in fields.items():
            earlier = self.sources.get(name, DRAFT)
            if earlier != DRAFT and meaning(name, self.fields[name]) != meaning(name, text):
                notes.add(self.name, f"{source} overrides the {name} of {earlier}")
            self.fields[name] = text
            self.sources[name] = source

    def drop(self, name: str) -> None:
        del self.fields[name]
        del self.sources[name]

    @property
    def has_lyrics(self) -> bool:
        return meaning("lyrics", self.fields.get("lyrics", "")) not in (None, INSTRUMENTAL)

    @property
    def is_marked_instrumental(self) -> bool:
        return meaning("is_instrumental", self.fields.get("is_instrumental", "")) is True
