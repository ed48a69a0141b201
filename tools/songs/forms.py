"""The forms of text beside a song: `key: value` lines, ai-toolkit's elements, and plain text."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ...console import InputError
from .record import BOOKKEEPING, FIELD_OF, Fields, Origin, heading, known_fields

KEYED_LINE = re.compile(r"\s*([^\W\d][\w\s()/-]{0,30})[:：](.*)")
ELEMENT = re.compile(r"<(\w+)>(.*?)</\1>", re.IGNORECASE | re.DOTALL)
OPENING_TAG = re.compile(r"^[ \t]*<(\w+)>", re.MULTILINE)
HASHTAGS = re.compile(r"#\w[^:]*")
LYRICS_HINT = "if they are lyrics, put a `lyrics:` line before them"


@dataclass
class KeyedValue:
    key: str
    value: str

    @property
    def field(self) -> str | None:
        return FIELD_OF.get(heading(self.key))

    @property
    def heads_a_section(self) -> bool:
        """As `Verse 1:` does, above its words."""
        same_line, _, below = self.value.partition("\n")
        return not self.field and not same_line.strip() and bool(below.strip())

    @property
    def runs_on(self) -> bool:
        return "\n" in self.value.strip()

    @property
    def has_verses(self) -> bool:
        return re.search(r"\n\s*[\n\[]", self.value.strip()) is not None


def keyed_line(line: str) -> KeyedValue | None:
    match = KEYED_LINE.fullmatch(line)
    if not match:
        return None
    keyed = KeyedValue(match[1].strip(), match[2])
    is_known = keyed.field or heading(keyed.key) in BOOKKEEPING
    # An indented line, or a longer phrase before a colon, goes on with the caption.
    looks_like_a_key = not line[0].isspace() and len(keyed.key.split()) <= 3
    return keyed if is_known or looks_like_a_key else None


class Split(NamedTuple):
    unkeyed: list[str]  # the lines before the first key
    values: list[KeyedValue]
    comments: list[str]


def split_keyed(text: str) -> Split:
    unkeyed = []
    values: list[KeyedValue] = []
    comments = []
    for line in text.strip().split("\n"):
        if values and values[-1].field == "lyrics":
            values[-1].value += "\n" + line
        elif line.lstrip().startswith("#"):
            comments.append(line.strip())
        elif keyed := keyed_line(line):
            values.append(keyed)
        elif values:
            values[-1].value += "\n" + line
        elif line.strip():
            unkeyed.append(line)
    return Split(unkeyed, values, comments)


def is_keyed(text: str) -> bool:
    """A line of a song may start with `Key:` too, so without a caption or lyrics key all lines must be values."""
    split = split_keyed(text)
    fields = {keyed.field for keyed in split.values}
    if "caption" in fields or "lyrics" in fields:
        return True
    if split.unkeyed or fields == {None} or any(keyed.heads_a_section for keyed in split.values):
        return False
    return not any(keyed.has_verses or (keyed.runs_on and keyed.field != "genre") for keyed in split.values)


def read_keyed(text: str, origin: Origin) -> Fields:
    unkeyed, values, comments = split_keyed(text)
    if unkeyed:
        origin.note(f"the text before its first `key: value` line is left out: {unkeyed[0][:60]}")
    for comment in comments:
        if HASHTAGS.fullmatch(comment):
            origin.note(f"a line that starts with # is a comment, and is left out: {comment[:60]}")
    for keyed in values:
        if heading(keyed.key) == "audio":  # a table names the file so, but here it may describe the sound
            origin.note(f"{keyed.key!r} is not a known key and is left out")
        elif keyed.field in ("caption", "genre") and keyed.has_verses:
            origin.note(f"the lines after its {keyed.key} continue it; {LYRICS_HINT}")
        elif keyed.field not in ("caption", "genre", "lyrics") and keyed.runs_on:
            origin.note(f"the lines after its {keyed.key} are left out; {LYRICS_HINT}")
            keyed.value = keyed.value.strip().partition("\n")[0]
    return known_fields([(keyed.key, keyed.value) for keyed in values], origin)


def has_elements(text: str) -> bool:
    """Lyrics may mark a section as <Instrumental> or <Repeat>, and never close that."""
    opened = {heading(tag) for tag in OPENING_TAG.findall(text)}
    closed = {heading(tag) for tag, _ in ELEMENT.findall(text)}
    if "caption" in opened or "lyrics" in opened:
        return True
    return any(tag in FIELD_OF for tag in opened & closed)


def read_elements(text: str, origin: Origin) -> Fields:
    rest = ELEMENT.sub("\n", text).strip()
    if unclosed := OPENING_TAG.search(rest):
        raise InputError(f"{origin.name} opens <{unclosed[1]}> and never closes it; add </{unclosed[1]}>")
    if rest:
        origin.note(f"the text outside its elements is left out: {rest[:60]}")
    return known_fields(ELEMENT.findall(text), origin)


def read_plain(text: str, field: str, origin: Origin) -> Fields:
    """A file whose name says which field it holds."""
    if has_elements(text):
        return read_elements(text, origin)
    return known_fields([(field, text)], origin)


def read_song_txt(text: str, plain_field: str, origin: Origin) -> Fields:
    """`song.txt`, which each tool uses in its own way."""
    if has_elements(text):
        return read_elements(text, origin)
    if is_keyed(text):
        return read_keyed(text, origin)
    values = split_keyed(text).values
    if key := next((keyed.key for keyed in values if keyed.field), None):
        origin.note(f"it is read as {plain_field}, though a line starts with `{key}:`; add a `{plain_field}:` line")
    return known_fields([(plain_field, text)], origin)
