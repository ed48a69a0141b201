"""The fields that describe a song, the names that people give them, and what one file says of them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ...data import normalize_name
from ...runtime import InputError, inline, listing, warn
from ..song_text import INSTRUMENTAL, read_value
from .lyrics import quoted, without_markup
from .stamps import SECTION_MARK

Fields = dict[str, str]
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
    "caption": ["captions", "cot caption", "style", "styles", "style of music"],
    "prompt": ["description", "tags"],
    "genre": ["genres"],
    "lyrics": ["formatted lyrics", "raw lyrics", "norm lyrics", "cot lyrics"],
    "is_instrumental": ["make instrumental"],
    "bpm": ["cot bpm"],
    "keyscale": ["key signature", "cot keyscale"],
    "timesignature": ["cot timesignature"],
    "language": ["languages", "cot vocal language"],
}
VALUE_KEYS = ("text", "value", "content", "plain")  # as in "lyrics": {"text": "..."}
# Objects whose `description`, `tags` or `language` is not the song's.
ABOUT_OTHERS = ("artist", "author", "album", "channel", "owner", "persona", "playlist", "project", "uploader", "user")
FILE_HEADINGS = ("file", "filename", "audiopath", "audiofile", "filepath", "path", "audio")
# These say nothing that could be used: the length is measured.
BOOKKEEPING = (*FILE_HEADINGS, "duration", "id", "labeled")


def heading(text: str) -> str:
    """So that `Key scale`, `key_scale` and `keyScale` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).lower())


FIELD_OF = {heading(spelling): name for name, others in SPELLINGS.items() for spelling in [name, *others]}
FIELD_OF |= {heading(spelling): name for name, others in SECOND_CHOICES.items() for spelling in others}
RANK_OF = {heading(spelling): rank for others in SECOND_CHOICES.values() for rank, spelling in enumerate(others, 1)}


def field_of(key: str) -> str | None:
    """Return the field that a key names. Of several names, as in `Description / genre`, the first known one counts."""
    return next(filter(None, (FIELD_OF.get(heading(name)) for name in [key, *key.split("/")])), None)


def folded(name: str) -> str:
    return normalize_name(name).casefold()


class Notes:
    """Warnings, each said once with all the files that it concerns."""

    def __init__(self) -> None:
        self.files_of: dict[str, list[str]] = defaultdict(list)
        self.unused_keys: dict[str, set[str]] = defaultdict(set)  # of each file
        self.general: list[str] = []  # those that name their own files

    def add(self, file: str, message: str) -> None:
        self.files_of[message].append(file)

    def tell(self) -> None:
        for message in self.general:
            warn(message)
        for file, keys in self.unused_keys.items():
            self.add(file, f"these keys are not used: {listing(sorted(keys), 12)}")
        for message, files in self.files_of.items():
            warn(f"{listing(dict.fromkeys(files))}: {inline(message)}")


class Reading(NamedTuple):
    """What one file, tag or row of a table says of a song."""

    label: str  # how messages and the table of songs name it
    fields: Fields
    unreadable: Mapping[str, InputError] = MappingProxyType({})  # fields that it has, but that cannot be read
    is_lrc: bool = False  # whether a player wrote its lyrics, so that any times in them are LRC's


class TextFile(NamedTuple):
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


def has_verses(text: str, is_beside_a_style: bool = False) -> bool:
    """Return whether a text has the shape of lyrics: a section's mark, stanzas, or several unfinished lines."""
    lines = text.strip().split("\n")
    if len(lines) == 1:
        return meaning("lyrics", text) == INSTRUMENTAL and text.strip().startswith("[")
    if any(not line.strip() or SECTION_MARK.fullmatch(line.strip()) for line in lines):
        return True
    open_lines = sum(not line[0].isspace() and not line.endswith((".", ",")) for line in lines)
    return open_lines >= (2 if is_beside_a_style else 4)


def flattened(pairs: Iterable[tuple[str, Any]]) -> tuple[list[tuple[str, Any]], dict[str, dict[str, Any]]]:
    """Return the pairs that have a value, with lists of text joined, and then the objects under other keys."""
    plain = []
    objects = {}
    for key, value in pairs:
        name = field_of(key)
        if name and isinstance(value, dict):
            value = next((value[inner] for inner in VALUE_KEYS if inner in value), value)
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = ("\n" if name == "lyrics" else ", ").join(value)
        if not name and isinstance(value, dict):
            objects[key] = value
        elif value is not None and str(value).strip() and heading(key) not in BOOKKEEPING:
            plain.append((key, value))
    return plain, objects


def by_shape(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Rename a `prompt` that holds verses, since some services keep the lyrics under that key."""
    has_style = any(field_of(key) in STYLE_FIELDS and heading(key) != "prompt" for key, _ in pairs)
    return [
        (
            "raw lyrics"
            if heading(key) == "prompt" and isinstance(value, str) and has_verses(value, has_style)
            else key,
            value,
        )
        for key, value in pairs
    ]


def known_fields(pairs: Iterable[tuple[str, Any]], file: TextFile) -> Fields:
    """Return the values under our names, without those that say nothing. Objects are searched one level deep."""
    plain, objects = flattened(pairs)
    fields: Fields = {}
    for key, value in sorted(by_shape(plain), key=lambda pair: RANK_OF.get(heading(pair[0]), 0)):
        name = field_of(key)
        is_instrumental = meaning("is_instrumental", fields.get("is_instrumental", "")) is True
        is_settled = name in fields or (name == "lyrics" and is_instrumental)
        is_structure = isinstance(value, dict | list)
        if not name or (heading(key) in RANK_OF and (is_settled or is_structure)):
            if not name or fields.get(name) != tidied(name, str(value)):
                file.notes.unused_keys[file.name].add(key.strip()[:40])
            continue
        if is_structure:
            raise InputError(f"{file.name}: {key} is neither text nor a number; correct it")
        if len(str(value)) > MOST_LETTERS:
            raise InputError(f"{file.name}: its {name} is over the limit of {MOST_LETTERS:,} characters; shorten it")
        text = tidied(name, str(value))
        switches_off = value is False and name not in ("lyrics", "is_instrumental")
        if switches_off or meaning(name, text) is None:
            continue
        if name in fields and meaning(name, fields[name]) != meaning(name, text):
            raise InputError(f"{file.name} gives two values for {name}, {quoted([fields[name], text])}; keep one")
        fields[name] = text
    for key, inner in objects.items():
        texts = [(name, value) for name, value in inner.items() if field_of(name) or not isinstance(value, dict)]
        found = known_fields(texts, file) if heading(key) not in ABOUT_OTHERS else {}
        if not found:
            file.notes.unused_keys[file.name].add(key.strip()[:40])
        fields = found | fields
    return fields
