"""What a tensor folder remembers: each folder of songs that was prepared into it, with its settings and its songs.

A song belongs to the innermost source that holds it. It is known by its audio, and a source by its songs.
"""

import copy
import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ...checkpoint import write_json
from ...runtime import InputError, read_json
from .song_folder import SOURCES_FILE
from .tensor_folder import FORMAT_VERSION


@dataclass
class Settings:
    """Each is the value of the flag of its name."""

    dataset_json: str = ""
    model: str = "turbo"
    split: float = 0
    max_duration: float = 0
    caption: str = ""
    trigger: str | None = None  # empty after --no-trigger
    tag_position: str | None = None
    genre_ratio: float | None = None
    normalize: str = "none"
    encoding: str | None = None
    hints: bool = True


@dataclass
class KnownSong:
    name: str  # its path within its source
    audio: str  # its fingerprint
    tensor_name: str  # of its file, to which its pieces add a number
    files: list[str]  # none while it is left out
    is_instrumental: bool = False  # by --instrumental


@dataclass
class SongSource:
    path: Path
    settings: Settings
    songs: list[KnownSong] = field(default_factory=list)
    usual_trigger: dict[str, str] = field(default_factory=dict)  # custom_tag and tag_position, for a song without
    unrecorded: list[str] = field(default_factory=list)  # the settings that an earlier release used and did not store

    @property
    def audio(self) -> set[str]:
        return {song.audio for song in self.songs}

    @property
    def files(self) -> set[str]:
        return {name for song in self.songs for name in song.files}

    def twin_at(self, path: Path) -> "SongSource":
        """The same settings, for songs that were copied there or that lie inside this source."""
        return dataclasses.replace(copy.deepcopy(self), path=path, songs=[])

    def move_to(self, path: Path) -> None:
        """Its list goes along, if that lies in the same place from there."""
        listed = Path(self.settings.dataset_json)
        if self.settings.dataset_json and listed.anchor == self.path.anchor:
            moved = os.path.normpath(path / os.path.relpath(listed, self.path))
            if os.path.isfile(moved):
                self.settings.dataset_json = moved
        self.path = path


def read_sources(folder: Path) -> list[SongSource]:
    path = folder / SOURCES_FILE
    remedy = "delete it, and give each folder of songs its flags once more"
    if not path.exists():
        return []
    try:
        sources = [SongSource(**source) for source in read_json(path, remedy)["sources"]]
        for source in sources:
            stored: Any = dataclasses.replace(source)
            source.path = Path(stored.path)
            source.settings = Settings(**stored.settings)
            source.songs = [KnownSong(**song) for song in stored.songs]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record that `prepare` wrote; {remedy}") from error
    return sources


def write_sources(folder: Path, sources: list[SongSource]) -> None:
    stored = [dataclasses.asdict(source) | {"path": str(source.path)} for source in sources]
    write_json(folder / SOURCES_FILE, {"format_version": FORMAT_VERSION, "sources": stored})


def innermost(sources: list[SongSource], path: Path) -> SongSource | None:
    around = [source for source in sources if path.is_relative_to(source.path)]
    return max(around, key=lambda source: len(source.path.parts), default=None)


def lies_in(source: SongSource, found: dict[Path, str]) -> bool:
    """Whether these files hold the audio of at least half of its songs."""
    return 2 * len(source.audio.intersection(found.values())) >= max(1, len(source.audio))


def home_of(source: SongSource, root: Path, found: dict[Path, str]) -> Path:
    """The folder that would hold the source's songs as it did before, going by those that were found."""
    names = {song.audio: song.name for song in source.songs}
    homes: Counter[Path] = Counter()
    for path, audio in found.items():
        if audio in names:
            depth = len(PurePosixPath(names[audio]).parts)
            home = path.parents[min(depth, len(path.parents)) - 1]
            homes[home if home.is_relative_to(root) or home / names[audio] == path else root] += 1
    return root if root in homes else homes.most_common(1)[0][0]


def follow_moves(sources: list[SongSource], root: Path, audio_in: Callable[[Path], dict[Path, str]]) -> None:
    """Finds the sources that were moved or copied to `root`. `audio_in` gives the fingerprints in a folder."""
    found = audio_in(root)
    for source in list(sources):
        if os.path.realpath(source.path) == os.path.realpath(root):
            source.move_to(root)
        if source.audio.isdisjoint(found.values()):
            continue
        home = home_of(source, root, found)
        if home == source.path or not lies_in(source, audio_in(home)):
            continue
        occupant = next((other for other in sources if other.path == home), None)
        if occupant and lies_in(occupant, audio_in(home)):
            continue
        if not lies_in(source, audio_in(source.path)):
            if occupant:  # two albums have traded names, or the other is still to be found
                occupant.path = source.path
            source.move_to(home)
        elif not occupant and not home.is_relative_to(source.path):
            sources.append(source.twin_at(source.path))
            sources[-1].move_to(home)
