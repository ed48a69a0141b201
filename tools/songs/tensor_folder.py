"""The folder that `prepare` writes: its file names, what it already holds, and its manifest."""

import contextlib
import copy
import hashlib
import io
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import atomic_write, write_json, write_tensors
from ...data import (
    MANIFEST_FILE,
    has_trigger,
    listed_songs,
    load_pickle,
    metadata_of,
    normalize_name,
    tensor_files_in,
    unpadded_tensors,
)
from ...runtime import InputError, inline, read_json
from ..readers import is_being_read
from ..tensor_file import TensorFile
from .stored import part_of

FORMAT_VERSION = 1
HINT_KEYS = ("hinted_context_latents", "hinted_encoder_hidden_states", "hinted_encoder_attention_mask")


def refuse_if_in_use(folder: Path) -> None:
    if is_being_read(folder):
        raise InputError(f"a run is training on {inline(folder)}; wait for it, stop it, or give another --tensor-dir")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values], sort_keys=True).encode()).hexdigest()[:32]


def tensor_name(song: str, salt: str = "") -> str:
    """From the song's path within its source, so that adding a song of the same name elsewhere renames nothing."""
    stem = re.sub(r"[^\w -]+", "_", PurePosixPath(song).stem).strip()[:48]
    return f"{stem}-{hashlib.sha256((song + salt).encode()).hexdigest()[:8]}.pt"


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
    """As it was when the command began. A damaged file is in none of the collections but `files` and `listed`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path or Path()
        self.files = (
            {normalize_name(file.name): file for file in tensor_files_in(path)} if path and path.is_dir() else {}
        )
        self.listed = set(self.files)  # those that training takes
        self.metadata: dict[str, dict[str, Any]] = {}
        self.made: dict[str, dict[str, Any]] = {}  # how each file of ours was made
        self.hinted: set[str] = set()
        self.trigger: dict[str, str] = {}  # the official app keeps it in the manifest, and not in its songs' files
        if not self.files:
            return
        with contextlib.suppress(InputError):  # where the manifest is missing or damaged, all count
            self.listed = {normalize_name(file.name) for file in listed_songs(self.path)[0]}
            about = part_of(read_json(self.path / MANIFEST_FILE), "metadata")
            self.trigger = {
                key: about[key] for key in ("custom_tag", "tag_position") if isinstance(about.get(key), str)
            }
        for name in self.files:
            with contextlib.suppress(InputError):
                self.look_at(name)

    def look_at(self, name: str) -> None:
        stored = load_pickle(self.files[name])
        metadata = metadata_of(stored) if isinstance(stored, dict) else {}
        if made := part_of(metadata, "prepared"):
            unpadded_tensors(stored)
            self.made[name] = made
        self.metadata[name] = metadata
        unpadded_tensors(stored, hinted=True)
        self.hinted.add(name)

    def trigger_of(self, name: str) -> str:
        metadata = self.metadata.get(name, {})
        of_manifest = self.trigger.get("custom_tag", "").strip()
        if "custom_tag" not in metadata and has_trigger(str(metadata.get("caption")), of_manifest):
            return of_manifest
        return str(metadata.get("custom_tag") or "").strip()

    def file(self, name: str) -> Path:
        return self.files.get(name, self.path / name)

    def load(self, name: str) -> dict[str, Any]:
        """A copy in memory, because Windows cannot replace a file that is mapped."""
        return copy.deepcopy(load_pickle(self.file(name)))

    def save(self, name: str, song: dict[str, Any]) -> None:
        content = io.BytesIO()  # torch would turn a full disk into a RuntimeError
        torch.save(song, content)
        with atomic_write(self.file(name)) as draft:
            draft.write_bytes(content.getbuffer())

    def write_manifest(self, names: set[str], about: dict[str, str]) -> None:
        manifest = {"metadata": self.trigger | about, "samples": sorted(names), "num_samples": len(names)}
        write_json(self.path / MANIFEST_FILE, manifest)
