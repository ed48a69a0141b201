"""The one record that every form of description feeds, and the names that people give its fields."""

import contextlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...data import normalize_name
from ...runtime import InputError, inline, listing, warn
from .lyrics import quoted, read_lyrics, with_times_of, without_markup
from .prompts import INSTRUMENTAL, read_value, read_values
from .typed_text import NotUnicodeError

Fields = dict[str, str]
DRAFT = "draft"
TAGS = "tags"
STYLE_FIELDS = ("caption", "prompt", "genre")
MOST_LETTERS = 500_000  # in one value; the timed lyrics of a three-hour concert take a fifth of it
# A terminal's colours, and what is left where files were joined.
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\ufeff]")
SPELLINGS = {
    "caption": [],
    "prompt": [],  # the caption, unless a song has one under that name
    "genre": [],
    "lyrics": ["lyric"],
    "bpm": ["tempo", "tempo (bpm)", "bpm (tempo)", "beats per minute"],
    "keyscale": ["key", "scale", "initial key", "musical key"],
    "timesignature": ["signature", "sig", "time sig"],
    "language": ["lang", "vocal language"],
    "is_instrumental": ["instrumental"],
    "custom_tag": ["trigger", "trigger word"],
    "tag_position": [],
    "prompt_override": [],
    "repeat": ["repeats", "num repeats"],
}
# These count in their order, where no key above has a value. The official app writes its planner's choices as cot_.
SECOND_CHOICES = {
    "caption": ["captions", "cot caption"],
    "prompt": ["description", "tags"],
    "genre": ["genres"],
    "lyrics": ["formatted lyrics", "raw lyrics", "norm lyrics", "cot lyrics"],
    "bpm": ["cot bpm"],
    "keyscale": ["key signature", "cot keyscale"],
    "timesignature": ["cot timesignature"],
    "language": ["languages", "cot vocal language"],
}
FILE_HEADINGS = ("file", "filename", "audiopath", "audiofile", "filepath", "path", "audio")
# These say nothing that could be used: the length is measured.
BOOKKEEPING = (*FILE_HEADINGS, "duration", "id", "labeled")


def heading(text: str) -> str:
    """So that `Key scale`, `key_scale` and `keyScale` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).lower())


FIELD_OF = {heading(spelling): name for name, others in SPELLINGS.items() for spelling in [name, *others]}
FIELD_OF |= {heading(spelling): name for name, others in SECOND_CHOICES.items() for spelling in others}
RANK_OF = {heading(spelling): rank for others in SECOND_CHOICES.values() for rank, spelling in enumerate(others, 1)}


def folded(name: str) -> str:
    return normalize_name(name).casefold()


class Notes:
    """Warnings, each said once with all the files that it concerns."""

    def __init__(self) -> None:
        self.files_of: dict[str, list[str]] = defaultdict(list)
        self.unused_keys: dict[str, set[str]] = defaultdict(set)  # of each file

    def add(self, file: str, message: str) -> None:
        self.files_of[message].append(file)

    def tell(self) -> None:
        for file, keys in self.unused_keys.items():
            self.add(file, f"these keys are not used: {listing(sorted(keys), 12)}")
        for message, files in self.files_of.items():
            warn(f"{listing(dict.fromkeys(files))}: {inline(message)}")


class Origin(NamedTuple):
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


def tidied(name: str, text: str) -> str:
    if name in STYLE_FIELDS:
        text = without_markup(text)
    text = INVISIBLE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    return normalize_name("\n".join(line.rstrip() for line in text.strip().splitlines()))


def known_fields(pairs: Iterable[tuple[str, Any]], origin: Origin) -> Fields:
    """The values under our names, without those that say nothing."""
    fields: Fields = {}
    for key, value in sorted(pairs, key=lambda pair: RANK_OF.get(heading(pair[0]), 0)):
        name = FIELD_OF.get(heading(key))
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = ("\n" if name == "lyrics" else ", ").join(value)
        if value is None or (isinstance(value, str) and not value.strip()) or heading(key) in BOOKKEEPING:
            continue
        is_settled = name in fields or (name == "lyrics" and is_marked_instrumental(fields))
        is_structure = isinstance(value, dict | list)
        if not name or (heading(key) in RANK_OF and (is_settled or is_structure)):
            origin.notes.unused_keys[origin.name].add(key.strip()[:40])
            continue
        if is_structure:
            raise InputError(f"{origin.name}: {key} is neither text nor a number; correct it")
        if len(str(value)) > MOST_LETTERS:
            raise InputError(f"{origin.name}: its {name} is over the limit of {MOST_LETTERS:,} characters; shorten it")
        text = tidied(name, str(value))
        switches_off = value is False and name not in ("lyrics", "is_instrumental")
        if switches_off or meaning(name, text) is None:
            continue
        if name in fields and meaning(name, fields[name]) != meaning(name, text):
            raise InputError(f"{origin.name} gives two values for {name}, {quoted([fields[name], text])}; keep one")
        fields[name] = text
    return fields


def is_marked_instrumental(fields: Fields) -> bool:
    return meaning("is_instrumental", fields.get("is_instrumental", "")) is True


@dataclass
class Entry:
    """A song and all that describes it."""

    path: Path
    name: str  # its path within the folder, with forward slashes
    fields: Fields = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # where each field came from
    problem: str | None = None
    needs_encoding: bool = False  # whether its problem is text that is not Unicode
    is_described: bool = False  # by a file or a list of the user's; tags and drafts are neither
    unreadable: dict[str, InputError] = field(default_factory=dict)  # fields, until a stronger source gives them
    timed_lyrics: list[tuple[float, str]] = field(default_factory=list)  # seconds and line, if the lyrics have times
    lyric_remarks: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def left_out_if_bad(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.problem:
                self.problem = str(error)
                self.needs_encoding = isinstance(error, NotUnicodeError)

    def take_lyrics(self, given: str, source: str) -> Fields:
        """Keeps their times and remarks. Returns the words as they are sung, and the language of their header."""
        try:
            lyrics = read_lyrics(given, is_from_a_player=source == TAGS or source.lower().endswith("lrc"))
        except InputError as error:
            raise InputError(f"in {source}, {error}") from error
        if meaning("lyrics", lyrics.text) is None:
            return {}
        self.timed_lyrics = lyrics.timed or with_times_of(self.timed_lyrics, lyrics.text)
        self.lyric_remarks = [f"in the lyrics of {source}, {remark}" for remark in lyrics.remarks]
        has_language = meaning("language", lyrics.language) is not None
        return {"lyrics": lyrics.text} | ({"language": lyrics.language} if has_language else {})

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
            self.unreadable.pop(name, None)
            self.is_described = self.is_described or source not in (DRAFT, TAGS)

    def drop(self, name: str) -> None:
        del self.fields[name]
        del self.sources[name]
        if name == "lyrics":
            self.timed_lyrics = []
            self.lyric_remarks = []

    def has_own(self, name: str) -> bool:
        return self.sources.get(name, DRAFT) != DRAFT

    @property
    def has_lyrics(self) -> bool:
        values, _ = read_values({"lyrics": self.fields.get("lyrics")})
        return values.get("lyrics", INSTRUMENTAL) != INSTRUMENTAL

    @property
    def is_marked_instrumental(self) -> bool:
        return is_marked_instrumental(self.fields)

    @property
    def may_lack_its_lyrics(self) -> bool:
        """Whether nothing tells that it is an instrumental, though it has no lyrics."""
        if "lyrics" in self.fields or self.is_marked_instrumental:
            return False
        return not self.is_described or meaning("is_instrumental", self.fields.get("is_instrumental", "")) is False
