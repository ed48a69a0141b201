"""The forms of text beside a song: `key: value` lines, Markdown's sections, ai-toolkit's elements, and plain text."""

import re
import textwrap
from typing import NamedTuple

from ...runtime import InputError
from ..song_text import INSTRUMENTAL, READERS, read_values
from .fields import BOOKKEEPING, FIELD_OF, STYLE_FIELDS, Fields, TextFile, field_of, heading, known_fields, meaning
from .lyrics import TRANSCRIBER_HEADER, quoted, without_markup
from .stamps import TTML_START, Line

KEYED_LINE = re.compile(r"\s*([^\W\d][\w\s()/-]{0,30})([:：=])(.*)")
SECTION = re.compile(r"^#{1,3} *(caption|lyrics?|metadata|languages?):? *$", re.IGNORECASE | re.MULTILINE)
ELEMENT = re.compile(r"<(\w+)>((?:(?!<\1>).)*?)</\1>", re.IGNORECASE | re.DOTALL)
OPENING_TAG = re.compile(r"^[ \t]*<(\w+)>", re.MULTILINE)
SECTION_NAME = re.compile(r"intro|verse|(?:pre.?)?chorus|refrain|hook|bridge|outro", re.IGNORECASE)
YAML_BLOCK = re.compile(r"[|>][+-]?")
LYRICS_HINT = "if they are lyrics, put a `lyrics:` line before them"


class KeyedValue(NamedTuple):
    key: str
    lines: list[str]  # the first is what follows the key on its line

    @property
    def field(self) -> str | None:
        return field_of(self.key)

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
    def has_verses(self) -> bool:
        return re.search(r"\n\s*[\n\[]", self.value.strip()) is not None

    @property
    def looks_sung(self) -> bool:
        """As `Verse 1:` does above its words, or `Key: to my heart` above the next line."""
        first, *below = self.lines
        if self.field not in STYLE_FIELDS:
            return "\n" in self.value.strip() or (not self.field and not first.strip() and any(below))
        # A `description` often stands above lyrics, so only indented lines continue it.
        return self.has_verses or (self.field == "prompt" and bool(first) and any(line[:1].strip() for line in below))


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


def split_keyed(text: str) -> tuple[list[str], list[KeyedValue]]:
    """The lines before the first key, and the values. `#` starts a comment, and all after `lyrics:` is its value."""
    unkeyed = []
    values: list[KeyedValue] = []
    lines = iter(text.strip().split("\n"))
    for line in lines:
        if line.lstrip().startswith("#"):
            continue
        if keyed := keyed_line(line):
            values.append(keyed)
            if keyed.field == "lyrics":
                keyed.lines.extend(lines)
        elif values:
            values[-1].lines.append(line)
        elif line.strip():
            unkeyed.append(line)
    return unkeyed, values


def is_keyed(text: str) -> bool:
    """A line of a song may start with `Key:` too, so without a caption or lyrics key all lines must be values."""
    unkeyed, values = split_keyed(text)
    fields = {keyed.field for keyed in values if keyed.field}
    if TRANSCRIBER_HEADER.match(text.strip()):
        return False
    if unkeyed and fields == {"lyrics"} and Line(values[-1].lines[0]).is_sung:
        return False  # `Lyrics: Anna Berg`, below a title or a song, is a credit
    if fields & {"caption", "lyrics"}:
        return True
    # A downloader's form has a style beside a setting that makes sense, and may have blocks under keys of its own.
    has_setting = any(keyed.field in READERS and keyed.is_understood for keyed in values)
    styles = [keyed for keyed in values if keyed.field in STYLE_FIELDS]
    has_verses = any(SECTION_NAME.match(keyed.key) for keyed in values) or any(keyed.has_verses for keyed in styles)
    if not unkeyed and has_setting and styles and not has_verses:
        return True
    return not unkeyed and bool(fields or not values) and not any(keyed.looks_sung for keyed in values)


def end_of_lyrics(lines: list[str], given: set[str | None]) -> int:
    """Keys may follow the lyrics, if they are new, make sense, and nothing but keys follows them."""
    end = len(lines)
    for number in reversed(range(1, len(lines))):
        line = lines[number]
        keyed = keyed_line(line)
        may_follow_a_key = keyed.field not in given - {None} if keyed else line[:1] in ("", " ", "\t", "#")
        if not may_follow_a_key:
            break
        if keyed and keyed.is_understood and not line[0].isspace():
            end = number
    return end


def read_keyed(text: str, file: TextFile) -> Fields:
    left_out, values = split_keyed(text)
    if values and values[-1].field == "lyrics":
        lines = values[-1].lines
        end = end_of_lyrics(lines, {keyed.field for keyed in values})
        if after := [line for line in lines[end:] if line.strip()]:
            file.note(f"read as keys and not sung: {quoted(after)}. Keys belong before `lyrics:`")
        if Line(lines[0]).is_sung and re.search(r"\w", lines[0]) and lines[1:2] == [""]:
            file.note(f"{quoted(lines[:1])} is sung, since it follows `lyrics:`; if it is a credit, delete it")
        del lines[end:]
        values += split_keyed("\n".join(after))[1]
    pairs = []
    for keyed in values:
        value = keyed.value
        if keyed.field in STYLE_FIELDS and keyed.has_verses:
            file.note(f"the lines after its {keyed.key} continue it; {LYRICS_HINT}")
        elif keyed.field not in (*STYLE_FIELDS, "lyrics"):
            value, *rest = value.strip().split("\n")
            left_out += filter(None, rest)
        pairs.append((keyed.key, value))
    if left_out:
        file.note(f"these lines belong to no key, and are left out: {quoted(left_out)}; {LYRICS_HINT}")
    return known_fields(pairs, file)


def has_sections(text: str) -> bool:
    """`# Caption` may also be a comment above `caption:`."""
    fields = {FIELD_OF.get(heading(name)) for name in SECTION.findall(text)}
    is_commented = re.search(r"(?im)^#+ *(caption|lyrics):?\s*^\1 *[:=]", text)
    is_transcribed = TRANSCRIBER_HEADER.match(text.strip()) and "caption" not in fields
    return (
        text.lstrip().startswith("#") and bool(fields & {"caption", "lyrics"}) and not (is_commented or is_transcribed)
    )


def read_sections(text: str, file: TextFile) -> Fields:
    opening, *parts = SECTION.split(text)
    sections = list(zip(parts[::2], parts[1::2], strict=True))
    keyed = [opening, *(content for name, content in sections if heading(name) == "metadata")]
    named = [(name, content) for name, content in sections if heading(name) != "metadata"]
    return read_keyed(re.sub(r"(?m)^[-*] ", "", "\n".join(keyed)), file) | known_fields(named, file)


def has_elements(text: str) -> bool:
    """Lyrics may mark a section as <Instrumental> or <Repeat>, and never close that."""
    known = {tag.lower() for tag in OPENING_TAG.findall(text) if heading(tag) in FIELD_OF}
    return any(tag in ("caption", "lyrics") or f"</{tag}>" in text.lower() for tag in known)


def read_elements(text: str, file: TextFile) -> Fields:
    rest = ELEMENT.sub("\n", text).strip()
    if unclosed := OPENING_TAG.search(rest):
        raise InputError(f"{file.name} opens <{unclosed[1]}> and never closes it; add </{unclosed[1]}>")
    if rest:
        file.note(f"the text outside its elements is left out: {rest[:60]}")
    return known_fields(ELEMENT.findall(text), file)


def read_caption(text: str, file: TextFile) -> Fields:
    """A line such as `bpm: 92` is a key here too, while `Tempo: slow` may well describe the song."""
    if any(keyed.field == "caption" for keyed in split_keyed(text)[1]):
        return read_keyed(text, file)
    caption = []
    settings = []
    for line in text.split("\n"):
        keyed = keyed_line(line)
        if keyed and keyed.field in READERS and keyed.is_understood:
            settings.append((keyed.key, keyed.value))
        else:
            caption.append(line)
    return known_fields([("caption", "\n".join(caption)), *settings], file)


def is_one_paragraph(text: str) -> bool:
    """Lyrics have lines, or at least a mark or a time."""
    words = without_markup(text).strip()
    if len(words.splitlines()) != 1 or has_elements(text) or is_keyed(text) or TTML_START.match(text):
        return False
    return not words.startswith("[") and meaning("lyrics", words) != INSTRUMENTAL


def read_form(text: str, field: str, file: TextFile, may_have_keys: bool = False) -> Fields:
    """`field` is what the text holds if it has no form that says otherwise."""
    if has_elements(text):
        return read_elements(text, file)
    if has_sections(text):
        return read_sections(text, file)
    if may_have_keys and is_keyed(text):
        return read_keyed(text, file)
    return read_caption(text, file) if field == "caption" else known_fields([(field, text)], file)
