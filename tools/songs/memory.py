"""What a tensor folder remembers of each song: its files, and the flags that were given for it.

A song is known by the fingerprint of its audio, so it may be renamed, moved or tagged anew.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...checkpoint import remove, write_json
from ...data import is_tensor_file
from ...runtime import InputError, read_json
from ..song_text import INSTRUMENTAL
from .song import Song, SongFlags
from .tensor_folder import FORMAT_VERSION, TensorFolder, tensor_name

MEMORY_FILE = "remembered.json"
SOURCES_FILE = "sources.json"  # in which release 0.2 kept the flags of each folder of songs
REMEDY = "delete it, and give the songs their flags once more"


@dataclass(eq=False)
class KnownSong:
    fingerprint: str  # empty if the first release prepared it, which stored none
    path: Path  # where it was last seen
    folder: Path  # that which `prepare` was given then; a list may have named a song outside it
    whole_name: str  # of its tensor file, to which its pieces add a number
    files: list[str]  # none while it is left out
    flags: SongFlags
    # While the file's bytes stay the same, these spare decoding it again.
    file_digest: str = ""
    samples: int = 0
    channels: int = 2


def read_memory(folder: TensorFolder) -> list[KnownSong]:
    """Return the songs that the folder remembers, and those that only its tensor files tell of."""
    path = folder.path / MEMORY_FILE
    known = []
    try:
        for song in read_json(path, REMEDY)["songs"] if folder.exists and path.exists() else []:
            parts = {"path": Path(song["path"]), "folder": Path(song["folder"]), "flags": SongFlags(**song["flags"])}
            known.append(KnownSong(**song | parts))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record that `prepare` wrote; {REMEDY}") from error
    recorded = {name for song in known for name in song.files}
    return known + songs_of_files(folder, sorted(folder.listed.intersection(folder.made) - recorded))


def write_memory(folder: TensorFolder, known: list[KnownSong]) -> None:
    songs = [dataclasses.asdict(song) | {"path": str(song.path), "folder": str(song.folder)} for song in known]
    write_json(folder.path / MEMORY_FILE, {"format_version": FORMAT_VERSION, "songs": songs})
    remove(folder.path / SOURCES_FILE)  # all that it held is in the new file


def flags_in_sources_file(folder: TensorFolder) -> dict[str, tuple[Path, SongFlags]]:
    """Return the folder of songs and the flags that sources.json has for each tensor file."""
    path = folder.path / SOURCES_FILE
    found: dict[str, tuple[Path, SongFlags]] = {}
    try:
        for source in read_json(path, REMEDY)["sources"] if path.exists() else []:
            usual = source["usual_trigger"]
            flags = SongFlags(
                **source["settings"],
                folder_trigger=usual.get("custom_tag", ""),
                folder_tag_position=usual.get("tag_position", "prepend"),
            )
            found |= {name: (Path(source["path"]), flags) for song in source["songs"] for name in song["files"]}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record that `prepare` wrote; {REMEDY}") from error
    return found


def flags_in_file(folder: TensorFolder, name: str) -> SongFlags:
    """Return the flags that a tensor file itself shows."""
    trigger, position = folder.usual_trigger([name])
    return SongFlags(
        model=str(folder.metadata[name].get("model") or SongFlags.model),
        caption=str(folder.made[name].get("given_caption") or ""),
        trigger=trigger or None,
        tag_position=position if trigger else None,
        hints=name in folder.hinted,
    )


def songs_of_files(folder: TensorFolder, names: list[str]) -> list[KnownSong]:
    """Return the songs of tensor files that no memory lists, such as those of an earlier release."""
    in_sources_file = flags_in_sources_file(folder) if names else {}
    files_of = defaultdict(list)
    for name in names:
        files_of[str(folder.made[name].get("whole_name", name))].append(name)
    known = []
    for whole_name, files in files_of.items():
        metadata = folder.metadata[files[0]]
        path = Path(str(folder.made[files[0]].get("file")))
        root, flags = in_sources_file.get(files[0]) or (path.parent, flags_in_file(folder, files[0]))
        is_instrumental = all(folder.metadata[name].get("lyrics") == INSTRUMENTAL for name in files)
        fingerprint = "" if is_tensor_file(path) else str(metadata.get("recording_id") or metadata.get("song_id") or "")
        known.append(
            KnownSong(fingerprint, path, root, whole_name, files, replace(flags, instrumental=is_instrumental))
        )
    return known


class Recognizer:
    """Finds the known song that a file is."""

    def __init__(self, known: list[KnownSong]) -> None:
        self.by_fingerprint: dict[str, list[KnownSong]] = defaultdict(list)
        for song in known:
            self.by_fingerprint[song.fingerprint].append(song)

    def find(self, song: Song) -> KnownSong | None:
        """Of copies with the same audio, return the one at the same path if there is one."""
        same_audio = self.by_fingerprint.get(song.recording.fingerprint, []) if song.recording.fingerprint else []
        # The first release stored no fingerprint, but a file's name follows from its song's path within the folder.
        unmarked = self.by_fingerprint.get("", [])
        same_name = [
            known for known in unmarked if known.path == song.path or known.whole_name == tensor_name(song.name)
        ]
        candidates = same_audio or same_name
        return min(candidates, key=lambda known: known.path != song.path, default=None)
