"""The forms of text beside a song: `key: value` lines, ai-toolkit's elements, and plain text."""

import re
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from ...settings import InputError
from .lyrics import TRANSCRIBER_HEADER, quoted
from .prompts import READERS, read_values
from .record import (
    BOOKKEEPING,
    CAPTION_OR_LYRICS,
    FIELD_OF,
    STYLE_FIELDS,
    Fields,
    Origin,
    heading,
    known_fields,
    tidied,
)
from .stamps import Line
from .unsung import is_credit

KEYED_LINE = re.compile(r"\s*([^\W\d][\w\s()/-]{0,30})([:：=])(.*)")
TAG = re.compile(r"<(\w+)>")
CLOSING_TAG = re.compile(r"</(\w+)>")
OPENING_TAG = re.compile(r"^[ \t]*<(\w+)>", re.MULTILINE)
HASHTAGS = re.compile(r"#\w[^:]*")
YAML_BLOCK = re.compile(r"[|>][+-]?")
LYRICS_HINT = "if they are lyrics, put a `lyrics:` line before them"


@dataclass
class KeyedValue:
    key: str
    lines: list[str]  # the first is what follows the key on its line

    @property
    def field(self) -> str | None:
        return FIELD_OF.get(heading(self.key))

    @property
    def value(self) -> str:
        if YAML_BLOCK.fullmatch(self.lines[0].strip()):
            return textwrap.dedent("\n".join(self.lines[1:]))
        return "\n".join(self.lines)

    @property
    def is_understood(self) -> bool:
        values, _ = read_values({self.field: self.value} if self.field else {})
        return bool(values)

    @property
    def heads_a_section(self) -> bool:
        """As `Verse 1:` does, above its words."""
        return not self.field and not self.lines[0].strip() and bool(self.value.strip())

    @property
    def runs_on(self) -> bool:
        return "\n" in self.value.strip()

    @property
    def may_run_on(self) -> bool:
        """A `description` often stands above lyrics, so only indented lines continue it."""
        if self.field == "prompt":
            return all(line[:1] in ("", " ", "\t") for line in self.lines[1:]) or not self.lines[0].strip()
        return self.field in STYLE_FIELDS

    @property
    def has_verses(self) -> bool:
        return re.search(r"\n\s*[\n\[]", self.value.strip()) is not None


def keyed_line(line: str) -> KeyedValue | None:
    match = KEYED_LINE.fullmatch(line)
    if not match:
        return None
    key, sign, value = match.groups()
    if sign == "=" and re.fullmatch(r'"[^"]*"', value.strip()):  # as TOML quotes text
        value = value.strip()[1:-1]
    keyed = KeyedValue(key.strip(), [value])
    is_known = keyed.field or heading(keyed.key) in BOOKKEEPING
    # An indented line, or a longer phrase before a colon, goes on with the caption.
    looks_like_a_key = sign != "=" and not line[0].isspace() and len(keyed.key.split()) <= 3
    return keyed if is_known or looks_like_a_key else None


class Split(NamedTuple):
    unkeyed: list[str]  # the lines before the first key
    values: list[KeyedValue]
    comments: list[str]

    @property
    def fields(self) -> set[str]:
        return {keyed.field for keyed in self.values if keyed.field}


def split_keyed(text: str) -> Split:
    """All after `lyrics:` is its value."""
    split = Split([], [], [])
    lines = iter(text.strip().split("\n"))
    for line in lines:
        if line.lstrip().startswith("#"):
            split.comments.append(line.strip())
        elif keyed := keyed_line(line):
            split.values.append(keyed)
            if keyed.field == "lyrics":
                keyed.lines += lines
        elif split.values:
            split.values[-1].lines.append(line)
        elif line.strip():
            split.unkeyed.append(line)
    return split


def is_keyed(text: str) -> bool:
    """A line of a song may start with `Key:` too, so without a caption or lyrics key all lines must be values."""
    split = split_keyed(text)
    if TRANSCRIBER_HEADER.match(text.strip()):
        return False
    if split.unkeyed and split.fields == {"lyrics"} and Line(split.values[-1].lines[0]).is_sung:
        return False  # `Lyrics: Anna Berg`, below a title or a song, is a credit
    if "caption" in split.fields or "lyrics" in split.fields:
        return True
    if split.unkeyed or (split.values and not split.fields) or any(keyed.heads_a_section for keyed in split.values):
        return False
    return not any(keyed.has_verses or (keyed.runs_on and not keyed.may_run_on) for keyed in split.values)


def end_of_lyrics(lines: list[str], given: set[str]) -> int:
    """Keys may follow the lyrics, if they are new, make sense, and nothing but keys follows them."""
    end = len(lines)
    for number in reversed(range(1, len(lines))):
        line = lines[number]
        keyed = keyed_line(line)
        may_follow_a_key = keyed.field not in given if keyed else line[:1] in ("", " ", "\t", "#")
        if not may_follow_a_key:
            break
        if keyed and keyed.is_understood and not line[0].isspace():
            end = number
    return end


def with_keys_after_lyrics(split: Split, origin: Origin) -> Split:
    lyrics = split.values[-1]
    end = end_of_lyrics(lyrics.lines, split.fields)
    after = [line for line in lyrics.lines[end:] if line.strip()]
    if after:
        origin.note(f"read as keys and not sung: {quoted(after)}. Keys belong before `lyrics:`")
    later = split_keyed("\n".join(after))
    values = [*split.values[:-1], KeyedValue(lyrics.key, lyrics.lines[:end]), *later.values]
    return Split(split.unkeyed, values, split.comments + later.comments)


def may_be_a_credit(split: Split) -> bool:
    """Whether the `lyrics:` line has words of its own, and is set apart from the song or stands among credits."""
    *others, lyrics = split.values
    same_line, *below = lyrics.lines
    if "caption" in split.fields or not re.search(r"\w", same_line) or not Line(same_line).is_sung or not below:
        return False
    return not Line(below[0]).is_sung or is_credit(below[0]) or any(is_credit(f"{keyed.key}:") for keyed in others)


def read_keyed(text: str, origin: Origin) -> Fields:
    split = split_keyed(text)
    if "lyrics" in split.fields:
        if may_be_a_credit(split):
            origin.note(f"{quoted(split.values[-1].lines[:1])} is sung, since it follows `lyrics:`; delete a credit")
        split = with_keys_after_lyrics(split, origin)
    if split.unkeyed:
        origin.note(f"the text before its first `key: value` line is left out: {quoted(split.unkeyed)}")
    for comment in split.comments:
        if HASHTAGS.fullmatch(comment):
            origin.note(f"a line that starts with # is a comment, and is left out: {comment[:60]}")
    for keyed in split.values:
        if heading(keyed.key) == "audio":  # a table names the file so, but here it may describe the sound
            origin.note(f"{keyed.key!r} is not a known key and is left out")
        elif keyed.field in STYLE_FIELDS and keyed.has_verses:
            origin.note(f"the lines after its {keyed.key} continue it; {LYRICS_HINT}")
        elif keyed.field not in (*STYLE_FIELDS, "lyrics") and keyed.runs_on:
            first, *rest = keyed.value.strip().split("\n")
            origin.note(f"the lines after its {keyed.key} are left out: {quoted(filter(None, rest))}; {LYRICS_HINT}")
            keyed.lines = [first]
    return known_fields([(keyed.key, keyed.value) for keyed in split.values], origin)


def split_elements(text: str) -> tuple[list[tuple[str, str]], str]:
    """Each element's name and content, and the text outside them."""
    closings: dict[str, list[re.Match[str]]] = {}
    for closing in reversed(list(CLOSING_TAG.finditer(text))):
        closings.setdefault(closing[1].lower(), []).append(closing)
    elements = []
    outside = []
    done = 0
    for opening in TAG.finditer(text):
        ahead = closings.get(opening[1].lower(), [])  # the nearest is last
        while ahead and ahead[-1].start() < opening.end():
            ahead.pop()
        if ahead and opening.start() >= done:
            outside.append(text[done : opening.start()])
            elements.append((opening[1], text[opening.end() : ahead[-1].start()]))
            done = ahead[-1].end()
    return elements, "\n".join([*outside, text[done:]]).strip()


def has_elements(text: str) -> bool:
    """Lyrics may mark a section as <Instrumental> or <Repeat>, and never close that."""
    opened = {heading(tag) for tag in OPENING_TAG.findall(text)}
    closed = {heading(tag) for tag in CLOSING_TAG.findall(text)}
    if "caption" in opened or "lyrics" in opened:
        return True
    return any(tag in FIELD_OF for tag in opened & closed)


def read_elements(text: str, origin: Origin) -> Fields:
    elements, rest = split_elements(text)
    if unclosed := OPENING_TAG.search(rest):
        raise InputError(f"{origin.name} opens <{unclosed[1]}> and never closes it; add </{unclosed[1]}>")
    if rest:
        origin.note(f"the text outside its elements is left out: {rest[:60]}")
    return known_fields(elements, origin)


def read_caption(text: str, origin: Origin) -> Fields:
    """A line such as `bpm: 92` is a key here too, while `Tempo: slow` may well describe the song."""
    if "caption" in split_keyed(text).fields:
        return read_keyed(text, origin)
    caption = []
    settings = []
    doubted = []
    for line in text.split("\n"):
        keyed = keyed_line(line)
        if keyed and keyed.field in READERS and keyed.is_understood:
            settings.append((keyed.key, keyed.value))
            continue
        caption.append(line)
        if keyed and keyed.field:
            doubted.append(line)
    if doubted:
        origin.note(f"read as part of the caption: {quoted(doubted)}. If these are keys, start the file `caption:`")
    return known_fields([("caption", "\n".join(caption)), *settings], origin)


def read_plain(text: str, field: str, origin: Origin) -> Fields:
    """A file whose name says which field it holds."""
    if has_elements(text):
        return read_elements(text, origin)
    if field == "caption":
        return read_caption(text, origin)
    return known_fields([(field, text)], origin)


def lists_styles(text: str) -> bool:
    """One line of a few short, different phrases between commas, as in `dub techno, tape hiss, deep kick`."""
    phrases = [phrase.strip().lower() for phrase in re.split("[,，、]", text) if phrase.strip()]
    fewest = 1 if re.search(r"\d ?bpm\b", text, re.IGNORECASE) else 3
    if "\n" in text.strip() or not fewest <= len(phrases) <= 40 or re.search(r"[\[\]<>!?]|\. ", text):
        return False
    return len(set(phrases)) == len(phrases) and len(text.split()) <= 4 * len(phrases)


def read_song_txt(text: str, plain_field: str | None, origin: Origin) -> Fields:
    """`song.txt`, which each tool uses in its own way. `plain_field` is what the files beside it leave for it."""
    if has_elements(text):
        return read_elements(text, origin)
    if is_keyed(text):
        return read_keyed(text, origin)
    if not plain_field and lists_styles(text):
        return {CAPTION_OR_LYRICS: tidied("caption", text)}
    if plain_field == "caption":
        return read_caption(text, origin)
    if key := next((keyed.key for keyed in split_keyed(text).values if keyed.field), None):
        origin.note(f"it is read as lyrics, though a line has the key `{key}`; put keys first, then a `lyrics:` line")
    return known_fields([("lyrics", text)], origin)
