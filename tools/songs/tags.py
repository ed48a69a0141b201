"""What players and taggers store in the audio file itself."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ...runtime import InputError
from ..audio import ape_tag_of, container_tags
from .fields import Notes, Reading, TextFile, heading, known_fields
from .lyrics import read_lyrics
from .song import Song
from .stamps import STAMP
from .typed_text import ENCODING_REMEDY, NotUnicodeError

LABEL = "tags"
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


def lyric_readings(values: list[str], file: TextFile) -> Iterator[Reading]:
    """Yield each tag of lyrics, weakest first. The first plain lyrics win, and timed ones give them their times."""
    if not any(re.search("[\r\n]", value.strip()) for value in values):  # a comment for each line
        values = ["\n".join(values)]
    usable = [value for value in values if not times_syllables(value)]
    if not usable:
        yield unreadable("lyrics", InputError(f"its lyrics tag times single syllables and has no lines; {MOVE_THEM}"))
    for value in sorted(reversed(usable), key=lambda value: not read_lyrics(value, is_from_a_player=True).timed):
        yield Reading(LABEL, known_fields([("lyrics", value)], file), is_lrc=True)


def unreadable(field: str, error: InputError) -> Reading:
    return Reading(LABEL, {}, {field: error})


def read_tags(song: Song, notes: Notes) -> Iterator[Reading]:
    code_page = song.flags.encoding
    file = TextFile(song.name, notes)
    try:
        tags = stored_tags(song.path, code_page or "utf-8")
        has_ape_lyrics = re.search(rb"(?i)\0(?:unsynced ?)?lyrics\0[^\0]", ape_tag_of(song.path))
    except (InputError, OSError):  # it is reported when the audio is read
        return
    if has_ape_lyrics and "lyrics" not in tags:
        yield unreadable("lyrics", InputError(f"its lyrics are in an APE tag, which is not read; {MOVE_THEM}"))
    for field, values in tags.items():
        if UNDECODED in "".join(values):
            problem = f"its {field} tag is not {code_page or 'Unicode'} text; with a tag editor {ENCODING_REMEDY}"
            yield unreadable(field, NotUnicodeError(problem))
        elif field == "lyrics":
            yield from lyric_readings(values, file)
        else:
            genres = (genre.strip() for value in values for genre in value.split(";"))
            text = ", ".join(dict.fromkeys(genres)) if field == "genre" else values[0]
            yield Reading(LABEL, known_fields([(field, text)], file))
