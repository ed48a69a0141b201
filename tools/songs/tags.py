"""What players and taggers store in the audio file itself."""

import mmap
import re
from pathlib import Path

from ...settings import InputError
from .audio import opened
from .id3 import lyrics_in, synced_frames
from .record import Fields, Origin, heading, is_same, known_fields

# FFmpeg gives some ID3 and MP4 tags a common name, and passes the others on as they are.
TAG_NAMES = {
    "lyrics": ["lyrics", "unsyncedlyrics", "uslt", "syncedlyrics"],
    "bpm": ["tbpm", "bpm", "tmpo", "tempo"],
    "keyscale": ["tkey", "initialkey", "key"],
    "genre": ["genre"],
    "language": ["language", "tlan"],
}
FIELD_OF_TAG = {tag: name for name, tags in TAG_NAMES.items() for tag in tags}
LANGUAGE_PREFIX = re.compile(r"\A[a-zA-Z]{3}\|\|")  # some taggers write eng|| before the lyrics
END_TAG_BYTES = 2**16
LYRICS_IN_END_TAG = re.compile(rb"\0(?i:(?:unsynced ?)?lyrics)\0[^\0]|LYRICSBEGIN")  # APEv2's item, and Lyrics3


def stored_tags(path: Path) -> dict[str, str]:
    try:
        # MP4's tempo is passed on only with the first. The second spares a look at the audio, slow for WAV.
        with opened(path, export_all="1", probesize="32") as container:
            # Only Ogg keeps tags with the stream. The language of an MP4 stream is just its encoder's default.
            holder = container.streams.audio[0] if container.format.name == "ogg" else container
            return dict(holder.metadata)
    except InputError:  # it is reported when the audio is read
        return {}


def comment_values(path: Path, tag: str, joined: str) -> list[str]:
    """FFmpeg joins repeated Vorbis comments with a semicolon. The length before each in the file tells them apart."""
    if ";" not in joined:
        return [joined]
    content = joined.encode()
    name = f"{tag}=".encode()
    values = []
    start = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        for comment in re.finditer(b"\0" + re.escape(name), stored, re.IGNORECASE):
            end = start + int.from_bytes(stored[comment.start() - 3 : comment.start() + 1], "little") - len(name)
            if not start < end < len(content) or content[end] != ord(";"):
                break
            values.append(content[start:end].decode())
            start = end + 1
    return [*values, content[start:].decode()]


def tag_values(path: Path, tag: str, field: str, joined: str) -> list[str]:
    if field == "genre":
        return [", ".join(genre.strip() for genre in joined.split(";"))]
    if field != "lyrics":
        return [joined]
    values = [LANGUAGE_PREFIX.sub("", value) for value in comment_values(path, tag, joined)]
    has_a_line_each = not any(re.search("[\r\n]", value.strip()) for value in values)
    return ["\n".join(values)] if has_a_line_each else values


def has_lyrics_at_its_end(path: Path) -> bool:
    """FFmpeg passes over the tags that follow an MP3's audio."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - END_TAG_BYTES))
            end = file.read()
    except OSError:  # it is reported when the audio is read
        return False
    return re.search(b"APETAGEX|LYRICS200|LYRICSEND", end) is not None and LYRICS_IN_END_TAG.search(end) is not None


def read_tags(path: Path, origin: Origin) -> Fields:
    fields: Fields = {}
    # By length, so that ID3's `lyrics-eng` comes before a described `lyrics-translation-eng`.
    for tag, joined in sorted(stored_tags(path).items(), key=lambda item: len(item[0])):
        field = "lyrics" if tag.lower().startswith("lyrics-") else FIELD_OF_TAG.get(heading(tag))
        if not field:
            if "lyrics" in tag.lower() and "\n" in joined.strip():
                origin.note(f"its tag {tag} is not read; if those are its lyrics, put them in a .lyrics.txt file")
            elif tag.lower() == "cuesheet":
                origin.note(f"its tag {tag} is not read; to cut it into tracks, export that as a .cue file")
            continue
        if "\ufffd" in joined:
            origin.note(f"its tag {tag} is not Unicode and is left out; save it again with a tag editor")
            continue
        for number, value in enumerate(tag_values(path, tag, field, joined)):
            for name, text in known_fields([(field, value)], origin).items():
                if name in fields and not is_same(name, fields[name], text):
                    which = f"a later {tag}" if number else tag
                    origin.note(f"its tags give two values for {name}; that of {which} is left out")
                fields.setdefault(name, text)
    if "lyrics" not in fields and has_lyrics_at_its_end(path):
        origin.note("the lyrics in its APE or Lyrics3 tag are not read; put them in a .lyrics.txt file")
    return fields


def read_synced_lyrics(path: Path, origin: Origin) -> Fields:
    """Those of the first SYLT frame that has any."""
    try:
        texts = [text for frame in synced_frames(path) if (text := lyrics_in(frame))]
    except ValueError:
        origin.note("its tag SYLT cannot be read and is left out; save it again with a tag editor")
        return {}
    except OSError:  # it is reported when the audio is read
        return {}
    if len(texts) > 1:
        origin.note("its tags give two values for lyrics; that of a later SYLT is left out")
    return known_fields([("lyrics", text) for text in texts[:1]], origin)
