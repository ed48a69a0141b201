"""The folder that `prepare` writes: its file names, what it already holds, and its manifest."""

import contextlib
import copy
import filecmp
import hashlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import atomic_write, remove, write_json, write_tensors
from ...data import (
    MANIFEST_FILE,
    UNFINISHED_PREPARE,
    is_tensor_file,
    listed_songs,
    live_tensors,
    load_pickle,
    manifest_names,
    metadata_of,
    plain_name,
    tensor_files_in,
)
from ...settings import InputError, inline, listing, read_json, say, warn
from ..readers import is_being_read
from ..tensor_file import TensorFile
from .record import Entry

FORMAT_VERSION = 1


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values], sort_keys=True).encode()).hexdigest()[:32]


def tensor_name(song: str) -> str:
    """From the song's path alone, so that adding a song of the same name elsewhere renames nothing."""
    stem = re.sub(r"[^\w -]+", "_", PurePosixPath(song).stem).strip()[:48]
    return f"{stem}-{hashlib.sha256(song.encode()).hexdigest()[:8]}.pt"


def file_name_for(entry: Entry) -> str:
    """A repaired tensor file keeps its name."""
    return entry.name if is_tensor_file(entry.path) else tensor_name(entry.name)


def piece_name(whole_name: str, number: int) -> str:
    return f"{whole_name.removesuffix('.pt')}-{number:03}.pt"


def files_by_name(folder: Path) -> dict[str, Path]:
    return {plain_name(file.name): file for file in tensor_files_in(folder)}


def lies_in(song: Path, folder: Path) -> bool:
    return song.resolve().is_relative_to(folder.resolve())


def manifest_trigger(folder: Path) -> dict[str, str]:
    """The official app keeps `custom_tag` and `tag_position` in the manifest, and not in its songs' files."""
    try:
        about = read_json(folder / MANIFEST_FILE, "mend it").get("metadata")
    except InputError:
        return {}
    if not isinstance(about, dict):
        return {}
    return {key: about[key] for key in ("custom_tag", "tag_position") if isinstance(about.get(key), str)}


def counted_files(folder: Path) -> list[Path]:
    """Those that training would take. Where the manifest is damaged, all count."""
    try:
        return listed_songs(folder)[0]
    except InputError:
        return sorted(tensor_files_in(folder)) if os.access(folder, os.R_OK) and folder.is_dir() else []


def save_song(path: Path, song: dict[str, Any]) -> None:
    with atomic_write(path) as draft, draft.open("wb") as file:
        torch.save(song, file)


def song_to_amend(path: Path) -> dict[str, Any]:
    """A copy in memory, because Windows cannot replace a file that is mapped."""
    return copy.deepcopy(load_pickle(path))


def refuse_if_in_use(folder: Path) -> None:
    if is_being_read(folder):
        raise InputError(f"a run is training on {inline(folder)}; wait for it, stop it, or give another --tensor-dir")


class Staging:
    """On disk between the models, so that memory stays flat and a stopped command loses no finished work."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        with atomic_write(self.path / key) as draft:
            write_tensors(draft, tensors, {})

    def has(self, key: str) -> bool:
        return (self.path / key).is_file()

    def get(self, key: str) -> dict[str, Tensor]:
        return TensorFile(self.path / key).read_all()


class TensorFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = Staging(path / UNFINISHED_PREPARE)
        self.present = files_by_name(path)
        self.ours: dict[str, dict[str, Any]] = {}  # how each whole file of ours was made
        self.song_ids: dict[str, str] = {}
        self.foreign: dict[str, str] = {}  # each file of another tool, with the name of its audio
        for name, file in self.present.items():
            with contextlib.suppress(InputError):  # a damaged file is made again
                stored = load_pickle(file)
                metadata = metadata_of(stored) if isinstance(stored, dict) else {}
                made = metadata.get("prepared")
                if isinstance(made, dict):
                    live_tensors(stored)
                    self.ours[name] = made
                    self.song_ids[name] = str(metadata.get("song_id", ""))
                else:
                    self.foreign[name] = str(metadata.get("filename", ""))
        self.name_with_audio = {made.get("audio"): name for name, made in self.ours.items()}

    def file(self, name: str) -> Path:
        return self.present.get(name, self.path / name)

    def begin(self) -> None:
        """Marks the folder as unfinished, which training refuses. No run can start between the mark and the check."""
        was_marked = self.staging.path.exists()
        self.staging.path.mkdir(exist_ok=True)
        try:
            refuse_if_in_use(self.path)
        except InputError:
            if not was_marked:
                self.staging.path.rmdir()
            raise

    def claim(self, name: str, song: Path) -> dict[str, Any]:
        """How the file of this name was made, if there is one. It must not be another song's."""
        made = self.ours.get(name, {})
        other = Path(str(made.get("file", song)))
        if name in self.foreign or (other.is_file() and not filecmp.cmp(other, song, shallow=False)):
            raise InputError(f"{self.path / name} came from elsewhere and is kept; choose another --tensor-dir")
        return made

    def write_song(self, name: str, latents: Tensor, context: Tensor, condition: Tensor, metadata: dict) -> None:
        song = {
            "target_latents": latents.clone(),
            "attention_mask": torch.ones(len(latents)),
            "encoder_hidden_states": condition.clone(),
            "encoder_attention_mask": torch.ones(len(condition), dtype=torch.bool),
            "context_latents": context.clone(),
            "metadata": metadata,
        }
        live_tensors(song)  # refuses NaN and infinity
        save_song(self.file(name), song)

    def add_song_id(self, name: str, song_id: str) -> None:
        song = song_to_amend(self.file(name))
        song["metadata"]["song_id"] = song_id
        save_song(self.file(name), song)

    def from_elsewhere(self, current: dict[str, str], source: Path) -> set[str]:
        """The files that count now, and that another tool or another folder of songs gave."""
        recordings = set(current.values())
        names = set(self.foreign)
        for name, made in self.ours.items():
            song = Path(str(made.get("file")))
            is_outside = song.exists() and not lies_in(song, source)
            if is_outside and made.get("recording", made.get("audio")) not in recordings:
                names.add(name)
        if (self.path / MANIFEST_FILE).exists():
            with contextlib.suppress(InputError):  # a damaged manifest is replaced, and then all count
                names &= set(manifest_names(self.path / MANIFEST_FILE))
        return names

    def tell_of_unlisted(self, unlisted: list[str], source: Path) -> None:
        say(f"The manifest leaves out {listing(unlisted)}, which no present song gives")
        songs = [Path(str(self.ours[name].get("file"))) for name in unlisted if name in self.ours]
        gone = {song.parent for song in songs if not song.exists() and not lies_in(song, source)}
        if gone:
            warn(
                f"songs that were in {listing(map(str, sorted(gone)))} are no longer trained on; "
                "if they have only moved, prepare their new folder into this --tensor-dir too"
            )

    def finish(self, current: dict[str, str], audio_names: set[str], source: Path, about: dict[str, Any]) -> None:
        """Lists the current songs, each with its recording's key, and whatever came from elsewhere. Deletes none."""
        elsewhere = self.from_elsewhere(current, source)
        names = sorted({*current, *elsewhere})
        if names:
            about = manifest_trigger(self.path) | about
            write_json(self.path / MANIFEST_FILE, {"metadata": about, "samples": names, "num_samples": len(names)})
        elif self.present:
            say("No song could be prepared, so the folder keeps the songs that it had")
        if kept := sorted(elsewhere - set(current)):
            say(f"The manifest also lists {listing(kept)}, which came from elsewhere")
        if twice := [name for name in kept if self.foreign.get(name) in audio_names]:
            warn(
                f"another tool made {listing(twice)} from audio with the names of these songs; if it is the same, "
                "delete those files, or each song is learned twice and may be held out as well"
            )
        if names and (unlisted := sorted(self.present.keys() - set(names))):
            self.tell_of_unlisted(unlisted, source)
        remove(self.staging.path)
