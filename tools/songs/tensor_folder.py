"""The folder that `prepare` writes: what its files hold, whoever made them, and its manifest."""

import contextlib
import copy
import dataclasses
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterable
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
    stored_tensor,
    tensor_files_in,
    unpadded_tensors,
)
from ...decoder import LATENT_CHANNELS
from ...runtime import InputError, inline, read_json
from ..readers import is_being_read
from ..song_text import INSTRUMENTAL, TAG_POSITIONS, SongText, song_text
from ..tensor_file import TensorFile
from .fields import Notes, Reading, TextFile, known_fields
from .resolve import without_trigger
from .song import Song

FORMAT_VERSION = 1
HINT_KEYS = ("hinted_context_latents", "hinted_encoder_hidden_states", "hinted_encoder_attention_mask")


def refuse_if_in_use(folder: Path) -> None:
    if is_being_read(folder):
        raise InputError(f"a run is training on {inline(folder)}; wait for it, stop it, or give another --tensor-dir")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values], sort_keys=True).encode()).hexdigest()[:32]


def most_usual(values: Iterable[str], default: str) -> str:
    return next((value for value, _ in Counter(values).most_common(1)), default)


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
        self.exists = path is not None and path.is_dir()
        self.files = {normalize_name(file.name): file for file in tensor_files_in(self.path)} if self.exists else {}
        self.as_read = self.modification_times()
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

    def modification_times(self) -> dict[str, int]:
        return {file.name: file.stat().st_mtime_ns for file in self.path.glob("*.json")} if self.exists else {}

    def has_changed(self) -> bool:
        """Return whether another command has written the folder's records since they were read."""
        self.exists = self.path.is_dir()
        return self.modification_times() != self.as_read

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

    def usual_trigger(self, names: Iterable[str]) -> tuple[str, str]:
        """Return the trigger word that most of these files have, and where in the caption they have it."""
        words = {name: self.trigger_of(name) for name in sorted(names) if name in self.metadata}
        word = most_usual(words.values(), "")
        positions = (position_in(self.metadata[name], word) for name in words if word and words[name] == word)
        return word, most_usual(filter(None, positions), "prepend")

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

    def copy(self, name: str, new_name: str) -> None:
        self.save(new_name, self.load(name))
        self.metadata[new_name] = self.metadata[name]
        if name in self.hinted:
            self.hinted.add(new_name)

    def write_manifest(self, names: set[str], about: dict[str, str]) -> None:
        manifest = {"metadata": self.trigger | about, "samples": sorted(names), "num_samples": len(names)}
        write_json(self.path / MANIFEST_FILE, manifest)


# What a tensor file says of its song

STORED = "stored"
# Some tools store the first as true for every song, and the stored caption already follows the second.
NOT_TRUSTED = ("is_instrumental", "prompt_override")


def stored_metadata(path: Path) -> dict[str, Any]:
    stored = load_pickle(path)
    return metadata_of(stored) if isinstance(stored, dict) else {}


def part_of(metadata: dict[str, Any], key: str) -> dict[str, Any]:
    part = metadata.get(key)
    return part if isinstance(part, dict) else {}


def without_appended(caption: str, trigger: str) -> str:
    """The caption as it was before the trigger word was put at its end, if it was."""
    rest = caption.removesuffix(f", {trigger}")
    return caption if not trigger or has_trigger(rest, trigger) else rest


def stored_latents(path: Path) -> Tensor:
    """Whatever state the rest of the file is in."""
    stored = load_pickle(path)
    latents = stored_tensor(stored, "target_latents", 2)
    mask = stored_tensor(stored, "attention_mask", 1)
    if latents.shape != (len(mask), LATENT_CHANNELS) or not mask.any():
        raise InputError("its latents are misshapen or all masked; prepare it from the song")
    return latents.float()[mask.bool()]


def latents_fingerprint(path: Path) -> str:
    return hashlib.sha256(stored_latents(path).contiguous().numpy().data).hexdigest()


def position_in(metadata: dict[str, Any], trigger: str) -> str | None:
    """Where a file has its trigger word. Older files do not record it, but most captions show it."""
    made = part_of(metadata, "prepared")
    caption = str(metadata.get("caption") or "")
    if made.get("tag_position") in TAG_POSITIONS:
        return made["tag_position"]
    if caption == trigger:
        return "replace" if "caption" in part_of(made, "sources") else None
    return "prepend" if without_appended(caption, trigger) == caption else "append"


def stored_reading(song: Song) -> Reading:
    """Return a tensor file's own description, from which a repair builds its conditioning again."""
    metadata = stored_metadata(song.path)
    if not metadata.keys() & {"caption", "lyrics", "custom_tag", "genre"}:
        raise InputError("it stores no caption or lyrics to rebuild from; prepare it from the song")
    pairs = [
        (str(key), value) for key, value in metadata.items() if key not in NOT_TRUSTED and not isinstance(value, dict)
    ]
    fields = known_fields(pairs, TextFile(song.name, Notes()))  # no notes, since each tool stores keys of its own
    if song.flags.trigger == "" and "custom_tag" in fields:  # --no-trigger
        fields["caption"] = without_trigger(fields.get("caption", ""), fields.pop("custom_tag"))
    return Reading(STORED, {"lyrics": INSTRUMENTAL} | fields)


def stored_text(path: Path) -> SongText:
    """Of a tensor file that only gains hints. It is not cleaned, so that both conditions agree."""
    metadata = stored_metadata(path)
    if missing := [name for name in ("caption", "lyrics") if not isinstance(metadata.get(name), str)]:
        raise InputError(f"it stores no {' or '.join(missing)}; prepare the song's audio into a new --tensor-dir")
    text, _ = song_text(metadata)
    position = position_in(metadata, text.custom_tag) or "prepend"
    # Set apart, a trigger word at the end outlasts a caption that has to be shortened.
    caption = without_appended(text.caption, text.custom_tag) if position == "append" else text.caption
    return dataclasses.replace(text, caption=caption, tag_position=position)
