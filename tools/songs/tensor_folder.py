"""The folder that `prepare` writes: its file names, what it already holds, and its manifest."""

import contextlib
import hashlib
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...console import InputError, listing, say
from ...data import MANIFEST_FILE, listed_name, live_tensors, load_pickle, metadata_of, plain_name, tensor_files_in
from ...files import TensorFile, read_json, remove, same_content, whole, write_json, write_tensors

FORMAT_VERSION = 1


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values], sort_keys=True).encode()).hexdigest()[:32]


def tensor_name(song: str) -> str:
    """From the song's path alone, so that adding a song of the same name elsewhere renames nothing."""
    stem = re.sub(r"[^\w -]+", "_", PurePosixPath(song).stem).strip()[:48]
    return f"{stem}-{hashlib.sha256(song.encode()).hexdigest()[:8]}.pt"


class TensorFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.staging = path, path / ".unfinished"
        self.present = {plain_name(file.name): file for file in tensor_files_in(path)}
        self.ours: dict[str, dict[str, Any]] = {}  # how each whole file of ours was made
        self.foreign = set()
        for name, file in self.present.items():
            with contextlib.suppress(InputError):
                stored = load_pickle(file)
                if isinstance(stored, dict) and isinstance(made := metadata_of(stored).get("prepared"), dict):
                    live_tensors(stored)
                    self.ours[name] = made
                else:
                    self.foreign.add(name)
        self.with_audio = {made.get("audio"): self.present[name] for name, made in self.ours.items()}

    def claim(self, name: str, song: Path) -> dict[str, Any]:
        """How the file of this name was made, if there is one. It must not be another song's."""
        made = self.ours.get(name, {})
        other = Path(str(made.get("file", song)))
        if name in self.foreign or (other.is_file() and not same_content(other, song)):
            raise InputError(f"{self.path / name} came from elsewhere and is kept; choose another --tensor-dir")
        return made

    def stage(self, key: str, tensors: dict[str, Tensor]) -> None:
        """On disk between the models, so that memory stays flat and a stopped command loses no finished work."""
        with whole(self.staging / key) as draft:
            write_tensors(draft, tensors, {})

    def is_staged(self, key: str) -> bool:
        return (self.staging / key).is_file()

    def staged(self, key: str) -> dict[str, Tensor]:
        return TensorFile(self.staging / key).read_all()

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
        with whole(self.present.get(name, self.path / name)) as draft, draft.open("wb") as file:
            torch.save(song, file)

    def finish(self, current: dict[str, str], source: Path, about: dict[str, Any]) -> None:
        """Lists the current songs, given with their audio keys, and whatever came from elsewhere. Deletes no song."""
        others = {name: made for name, made in self.ours.items() if made.get("audio") not in current.values()}
        songs = {name: Path(str(made.get("file"))) for name, made in others.items()}
        elsewhere = self.foreign | {
            name
            for name, song in songs.items()
            if song.exists() and not song.resolve().is_relative_to(source.resolve())
        }
        with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):  # with no manifest, all counted
            elsewhere &= set(map(listed_name, read_json(self.path / MANIFEST_FILE)["samples"]))
        names = sorted({*current, *elsewhere})
        if names:
            write_json(self.path / MANIFEST_FILE, {"metadata": about, "samples": names, "num_samples": len(names)})
        if kept := sorted(elsewhere - set(current)):
            say(f"The manifest also lists {listing(kept)}, which came from elsewhere")
        if names and (unlisted := sorted(self.present.keys() - set(names))):
            say(f"The manifest leaves out {listing(unlisted)}, which no present song gives")
        remove(self.staging)
