"""What players and taggers store in the audio file itself."""

from pathlib import Path

from ...console import InputError
from .audio import opened
from .record import Fields, Origin, heading, known_fields, meaning

# FFmpeg gives some ID3 and MP4 tags a common name, and passes the others on as they are.
TAG_NAMES = {
    "lyrics": ["lyrics", "unsyncedlyrics", "uslt", "syncedlyrics"],
    "bpm": ["tbpm", "bpm", "tmpo", "tempo"],
    "keyscale": ["tkey", "initialkey", "key"],
    "genre": ["genre"],
    "language": ["language", "tlan"],
}
FIELD_OF_TAG = {tag: name for name, tags in TAG_NAMES.items() for tag in tags}


def stored_tags(path: Path) -> dict[str, str]:
    try:
        # MP4's tempo is passed on only with the first. The second spares a look at the audio, slow for WAV.
        with opened(path, export_all="1", probesize="32") as container:
            # Only Ogg keeps tags with the stream. The language of an MP4 stream is just its encoder's default.
            holder = container.streams.audio[0] if container.format.name == "ogg" else container
            return dict(holder.metadata)
    except InputError:  # it is reported when the audio is read
        return {}


def read_tags(path: Path, origin: Origin) -> Fields:
    fields: Fields = {}
    # By length, so that ID3's `lyrics-eng` comes before a described `lyrics-translation-eng`.
    for tag, value in sorted(stored_tags(path).items(), key=lambda item: len(item[0])):
        field = "lyrics" if tag.lower().startswith("lyrics-") else FIELD_OF_TAG.get(heading(tag))
        if not field:
            continue
        if "\ufffd" in value:
            origin.note(f"its tag {tag} is not Unicode and is left out; save it again with a tag editor")
            continue
        if field == "genre":
            value = ", ".join(genre.strip() for genre in value.split(";"))  # FFmpeg joins repeated tags so
        for name, text in known_fields([(field, value)], origin).items():
            if meaning(name, fields.setdefault(name, text)) != meaning(name, text):
                origin.note(f"its tags give two values for {name}; that of {tag} is left out")
    return fields
