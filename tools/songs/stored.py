"""Reading what anyone's tensor file says of its song."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from ...data import has_trigger, load_pickle, metadata_of, normalize_name, stored_tensor
from ...decoder import LATENT_CHANNELS
from ...runtime import InputError
from .prompts import TAG_POSITIONS
from .record import Entry, Notes, Origin, known_fields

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


def stored_entry(path: Path) -> Entry:
    """A tensor file as a song to repair."""
    entry = Entry(path, normalize_name(path.name))
    unsaid = Notes()  # each tool stores keys of its own, which no one typed
    with entry.left_out_if_bad():
        metadata = stored_metadata(path)
        if not metadata.keys() & {"caption", "lyrics", "custom_tag", "genre"}:
            raise InputError("it stores no caption or lyrics to rebuild from; prepare it from the song")
        pairs = [(str(key), value) for key, value in metadata.items() if key not in NOT_TRUSTED]
        entry.take(known_fields(pairs, Origin(entry.name, unsaid)), STORED, unsaid)
    return entry


def position_in(metadata: dict[str, Any], trigger: str) -> str | None:
    """Where a file has its trigger word. Older files do not record it, but most captions show it."""
    made = part_of(metadata, "prepared")
    caption = str(metadata.get("caption") or "")
    if made.get("tag_position") in TAG_POSITIONS:
        return made["tag_position"]
    if caption == trigger:
        return "replace" if "caption" in part_of(made, "sources") else None
    return "prepend" if without_appended(caption, trigger) == caption else "append"
