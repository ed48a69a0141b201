"""What players and taggers store in the audio file itself."""

import contextlib
import re
from pathlib import Path

from ...runtime import InputError
from .audio import ape_tag_of, container_tags
from .lyrics import read_lyrics
from .record import TAGS, Entry, Notes, Origin, heading, known_fields
from .stamps import STAMP
from .typed_text import ENCODING_REMEDY, NotUnicodeError

TAG_NAMES = {
    "lyrics": ["lyrics", "unsyncedlyrics", "uslt", "syncedlyrics"],
    "bpm": ["bpm", "tbpm", "tempo"],
    "keyscale": ["initialkey", "tkey", "key"],
    "genre": ["genre"],
    "language": ["language", "tlan"],
}
FIELD_OF_TAG = {tag: name for name, tags in TAG_NAMES.items() for tag in tags}
LANGUAGE_PREFIX = re.compile(r"\A[a-zA-Z]{3}\|\|")  # some taggers write eng|| before the lyrics
UNDECODED = "\N{REPLACEMENT CHARACTER}"
SEVERAL_WORDS = re.compile(r"\S\s+\S|[ぁ-鿿]{4}")  # Chinese and Japanese have no spaces
MOVE_THEM = "put the lyrics in a .lyrics.txt file beside the song"


def stored_tags(path: Path, encoding: str) -> dict[str, list[str]]:
    """Each field's values. The encoding is for ID3's Latin-1 frames, which old taggers filled with any code page."""
    from tinytag import TinyTag, TinyTagException

    tags = None
    with contextlib.suppress(TinyTagException), path.open("rb") as file:
        is_unsynchronised = re.match(rb"ID3..[\x80-\xff]", file.read(6), re.DOTALL)
        if not is_unsynchronised:
            file.seek(0)
            tags = TinyTag.get(file_obj=file, duration=False, encoding=encoding).as_dict()
    if tags is None:  # tinytag garbles such an ID3 tag, and reads none in Matroska, WavPack or APE
        tags = {name: [text] for name, text in container_tags(path).items()}
    values: dict[str, list[str]] = {}
    for tag, texts in tags.items():
        field = FIELD_OF_TAG.get(heading(tag.partition("-")[0]))  # as in lyrics-eng
        if field and isinstance(texts, list):
            values.setdefault(field, []).extend(LANGUAGE_PREFIX.sub("", text) for text in texts)
    return values


def times_syllables(lyrics: str) -> bool:
    """As a karaoke file's SYLT frame does. tinytag gives each syllable a line, and drops the frame's own breaks."""
    parts = [STAMP.split(line)[-1] for line in lyrics.split("\n") if STAMP.match(line)]
    is_many = len(parts) > 20 or any(part.endswith(" ") for part in parts)
    return is_many and 4 * sum(1 for part in parts if SEVERAL_WORDS.search(part)) < len(parts)


def take_lyrics(entry: Entry, values: list[str], notes: Notes) -> None:
    """The first plain lyrics win, and timed ones give them their times."""
    if not any(re.search("[\r\n]", value.strip()) for value in values):  # a comment for each line
        values = ["\n".join(values)]
    usable = [value for value in values if not times_syllables(value)]
    if not usable:
        entry.unreadable["lyrics"] = InputError(f"its lyrics tag times single syllables and has no lines; {MOVE_THEM}")
    for value in sorted(reversed(usable), key=lambda value: not read_lyrics(value, is_from_a_player=True).timed):
        entry.take(known_fields([("lyrics", value)], Origin(entry.name, notes)), TAGS, notes)


def take_tags(entry: Entry, code_page: str | None, notes: Notes) -> None:
    try:
        tags = stored_tags(entry.path, "utf-8")
        has_ape_lyrics = re.search(rb"(?i)\0(?:unsynced ?)?lyrics\0[^\0]", ape_tag_of(entry.path))
    except (InputError, OSError):  # it is reported when the audio is read
        return
    for field, values in tags.items():
        if code_page and UNDECODED in "".join(values):
            values = stored_tags(entry.path, code_page)[field]
        if UNDECODED in "".join(values):
            problem = f"its {field} tag is not {code_page or 'Unicode'} text; with a tag editor {ENCODING_REMEDY}"
            entry.unreadable[field] = NotUnicodeError(problem)
        elif field == "lyrics":
            take_lyrics(entry, values, notes)
        else:
            genres = (genre.strip() for value in values for genre in value.split(";"))
            text = ", ".join(dict.fromkeys(genres)) if field == "genre" else values[0]
            entry.take(known_fields([(field, text)], Origin(entry.name, notes)), TAGS, notes)
    if has_ape_lyrics and "lyrics" not in entry.fields:
        entry.unreadable["lyrics"] = InputError(f"its lyrics are in an APE tag, which is not read; {MOVE_THEM}")
