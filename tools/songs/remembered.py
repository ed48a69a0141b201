"""What a tensor folder remembers from earlier commands: its trigger word, and the captions that --caption gave.

It is read from the songs' files and the manifest, so it holds for any release, and any tool that stores the word.
"""

import contextlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ...data import has_trigger, plain_name
from ...settings import InputError
from .prompts import TAG_POSITIONS
from .record import Entry
from .stored import part_of, stored_metadata, without_appended
from .tensor_folder import counted_files, file_name_for, manifest_trigger


class Earlier(NamedTuple):
    trigger: str = ""
    position: str | None = None  # None where the file does not tell
    given_caption: str = ""


def position_in(metadata: dict[str, Any], trigger: str) -> str | None:
    """Older files do not record it, but most captions show it."""
    made = part_of(metadata, "prepared")
    caption = str(metadata.get("caption") or "")
    if made.get("tag_position") in TAG_POSITIONS:
        return made["tag_position"]
    if caption == trigger:
        return "replace" if "caption" in part_of(made, "sources") else None
    return "prepend" if without_appended(caption, trigger) == caption else "append"


def earlier_from(metadata: dict[str, Any], of_manifest: str) -> Earlier:
    trigger = str(metadata.get("custom_tag") or "").strip()
    if of_manifest and "custom_tag" not in metadata and has_trigger(str(metadata.get("caption")), of_manifest):
        trigger = of_manifest
    given_caption = str(part_of(metadata, "prepared").get("given_caption") or "")
    return Earlier(trigger, position_in(metadata, trigger) if trigger else None, given_caption)


def most_usual(values: list[Any]) -> Any:
    return Counter(values).most_common(1)[0][0] if values else None


def shows_only_its_trigger(metadata: dict[str, Any]) -> bool:
    """Without recording whether the song had a caption, as in the oldest files."""
    return metadata.get("caption") == metadata.get("custom_tag") and "sources" not in part_of(metadata, "prepared")


class Remembered:
    def __init__(self, folder: Path | None, entries: list[Entry]) -> None:
        stored = {}
        for file in counted_files(folder) if folder else []:
            with contextlib.suppress(InputError):  # a damaged file is made again
                stored[plain_name(file.name)] = stored_metadata(file)
        of_manifest = manifest_trigger(folder).get("custom_tag", "").strip() if folder else ""
        songs = [earlier_from(metadata, of_manifest) for metadata in stored.values()]
        self.by_name: dict[str, Earlier] = {}
        self.by_path: dict[str, Earlier] = {}
        for (name, metadata), song in zip(stored.items(), songs, strict=True):
            made = part_of(metadata, "prepared")
            self.by_name[str(made.get("whole_name", name))] = song
            self.by_path[str(made.get("file"))] = song

        trigger = most_usual([song.trigger for song in songs]) or ""
        position = most_usual([song.position for song in songs if song.trigger == trigger and song.position])
        has_captions = any("caption" in entry.fields and self.earlier(entry) for entry in entries)
        if trigger and has_captions and all(map(shows_only_its_trigger, stored.values())):
            position = "replace"
        self.usual = Earlier(trigger, position)  # what a new song gets

    def earlier(self, entry: Entry) -> Earlier | None:
        """None for a song that is new to the folder. The songs may have moved, or be given from another folder."""
        return self.by_path.get(plain_name(str(entry.path))) or self.by_name.get(file_name_for(entry))
