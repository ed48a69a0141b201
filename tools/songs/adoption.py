"""Tensors that no source records, as those of earlier releases: their sources, from what the files themselves tell."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ...data import is_tensor_file
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError
from .audio import Survey
from .pieces import song_id_of
from .preparation import recording_key
from .sources import KnownSong, Settings, SongSource
from .stored import part_of, position_in
from .tensor_folder import TensorFolder, tensor_name

GONE = "gone:"  # in place of the fingerprint of a song that had moved away, before its song_id if it has one


def most_usual(values: Iterable[Any]) -> Any:
    return next((value for value, _ in Counter(values).most_common(1)), None)


def usual_trigger(folder: TensorFolder, names: Iterable[str]) -> dict[str, str]:
    """The word that most of these files have, and where they have it."""
    words = {name: folder.trigger_of(name) for name in sorted(names) if name in folder.metadata}
    word = most_usual(words.values())
    if not word:
        return {}
    positions = (position_in(folder.metadata[name], word) for name in words if words[name] == word)
    return {"custom_tag": word, "tag_position": most_usual(filter(None, positions)) or "prepend"}


def root_of(song: Path, name: str) -> Path:
    """A tensor file's name holds a digest of the song's path within its source."""
    return next((root for root in song.parents if tensor_name(song.relative_to(root).as_posix()) == name), song.parent)


def list_of(fields_from: Iterable[object]) -> str:
    """The name of the dataset JSON, among those of the files that gave the songs' fields."""
    names = [str(name) for name in fields_from if str(name).lower().endswith(("json", ".jsonl"))]
    return most_usual(name for name in names if name != "*.json" and not name.lower().endswith("metadata.jsonl")) or ""


def source_from(root: Path, names: list[str], folder: TensorFolder) -> SongSource:
    made = [folder.made[name] for name in names]
    settings = Settings(
        model=most_usual(str(folder.metadata[name].get("model") or "turbo") for name in names),
        caption=most_usual(str(one["given_caption"]) for one in made if one.get("given_caption")) or "",
        hints=bool(folder.hinted.intersection(names)),
    )
    source = SongSource(root, settings, unrecorded=["normalize", "max_duration"])
    words = {folder.trigger_of(name) for name in names}
    if "" not in words:
        source.usual_trigger = usual_trigger(folder, names)
        settings.trigger = words.pop() if len(words) == 1 else None
    if settings.trigger and not any(position_in(folder.metadata[name], settings.trigger) for name in names):
        source.unrecorded.append("tag_position")
    if list_name := list_of(origin for one in made for origin in part_of(one, "sources").values()):
        places = [place / list_name for place in (root, root.parent, Path.cwd()) if (place / list_name).is_file()]
        settings.dataset_json = str(places[0]) if places else ""
        source.unrecorded += [] if places else ["dataset_json"]
    pieces = Counter(
        (folder.made[name].get("whole_name", name), folder.metadata[name].get("song_id")) for name in names
    )
    if max(pieces.values()) > 1:
        source.unrecorded.append("split")
    return source


def adopt(sources: list[SongSource], folder: TensorFolder, survey_of: Callable[[Path], Survey]) -> None:
    recorded = {name for source in sources for name in source.files}
    files_of = defaultdict(list)
    for name in sorted(folder.listed.intersection(folder.made) - recorded):
        made = folder.made[name]
        files_of[Path(str(made.get("file"))), str(made.get("whole_name", name))].append(name)
    songs_in = defaultdict(list)
    for (path, whole_name), names in files_of.items():
        metadata = folder.metadata[names[0]]
        audio = GONE + str(metadata.get("recording_id") or metadata.get("song_id") or "")
        with contextlib.suppress(InputError):
            audio = survey_of(path).fingerprint
        root = root_of(path, whole_name)
        songs_in[root].append(KnownSong(path.relative_to(root).as_posix(), audio, whole_name, names))
    for root, songs in songs_in.items():
        if not any(source.path == root for source in sources):
            sources.append(source_from(root, [name for song in songs for name in song.files], folder))
        next(source for source in sources if source.path == root).songs += songs


def recognise_gone(sources: list[SongSource], folder: TensorFolder, found: dict[Path, Survey]) -> None:
    """By their samples, or, since the first release stored no song_id, by their name and length."""
    known = {audio for source in sources for audio in source.audio}
    gone = [song for source in sources for song in source.songs if song.audio.startswith(GONE)]
    for path, survey in found.items():
        if not gone or survey.fingerprint in known:
            continue
        song_id = ""
        with contextlib.suppress(InputError):
            song_id = "" if is_tensor_file(path) else song_id_of(path)
        for song in gone:
            frames = sum(folder.made.get(name, {}).get("frames", 0) for name in song.files)
            is_alike = (
                path.as_posix().endswith(f"/{song.name}") and abs(survey.seconds * FRAMES_PER_SECOND - frames) < 3
            )
            if is_alike if song.audio == GONE or not song_id else song.audio == GONE + song_id:
                song.audio = survey.fingerprint


def recover_level(source: SongSource, folder: TensorFolder, found: dict[Path, Survey], vae_stamp: str | None) -> None:
    """Finds --normalize and --max-duration, by trying which of their values give a stored audio key."""
    made = [folder.made[name] for name in source.files or folder.listed if name in folder.made]  # a copy has no files
    keys = {one.get("recording", one.get("audio")) for one in made}
    longest = max((one.get("frames", 0) for one in made), default=0) / FRAMES_PER_SECOND
    songs = [path for path, survey in found.items() if survey.fingerprint in source.audio or not source.songs]
    for path, normalize, seconds in itertools.product(songs, ("none", "peak", "loudness"), (0, longest)):
        if recording_key(path, found[path], Settings(normalize=normalize, max_duration=seconds), vae_stamp) in keys:
            recovered = {"normalize": normalize, "max_duration": seconds}
            vars(source.settings).update({name: recovered[name] for name in recovered if name in source.unrecorded})
            return
