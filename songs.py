"""Finding, reading and checking the songs of a tensor folder."""

import os
import pickle
import re
import unicodedata
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .decoder import LATENT_CHANNELS, ModelConfig
from .files import is_lfs_pointer, read_json
from .messages import InputError, listing, progress_bar, warn

MANIFEST_FILE = "manifest.json"
MAX_FRAMES = 65_536
MAX_CONDITION_ROWS = 8_192
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff")
MASK_OF = {
    "target_latents": "attention_mask",
    "context_latents": "attention_mask",
    "encoder_hidden_states": "encoder_attention_mask",
}


class SongTensors(NamedTuple):
    """The live frames and rows only, in fp32."""

    latents: Tensor  # [T, 64]
    context: Tensor  # [T, 128]
    condition: Tensor  # [rows, condition width]

    def checksum(self) -> int:
        return sum(zlib.crc32(tensor.numpy().data, place) for place, tensor in enumerate(self))


@dataclass(frozen=True)
class Song:
    """What stays in memory of a checked song."""

    path: Path
    name: str
    frames: int
    rows: int
    condition_width: int
    masked_frames: int
    masked_rows: int
    checksum: int
    caption: str
    family: str | None
    leaks_target: bool


def plain_name(name: str) -> str:
    """macOS stores accents apart from their letters, and a name need not be valid Unicode on Linux."""
    return unicodedata.normalize("NFC", name).encode("utf-8", "replace").decode()


def tensor_files_in(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".pt"
        and not (path.name.startswith("._") or path.name.lower().endswith(".tmp.pt") or path.is_dir())
    ]


def why_no_songs(folder: Path) -> str:
    audio, inner = 0, []
    for parent, _, names in os.walk(folder):
        audio += sum(name.lower().endswith(AUDIO_SUFFIXES) for name in names)
        if any(name.lower().endswith(".pt") for name in names) and tensor_files_in(Path(parent)):
            inner.append(parent)
    if inner:
        return f"{folder} holds no tensor files, but there are some in {listing(sorted(inner))}; name that folder"
    if audio:
        return f"{folder} holds {audio} audio files and no tensors; make them with the `prepare` command first"
    found = listing(sorted(os.listdir(folder))) or "it is empty"
    return f"{folder} holds no .pt files ({found}); name the folder that `prepare` or the official app wrote"


def listed_name(entry: str) -> str:
    """A manifest's entries are often paths from another machine, so only the last part counts."""
    return plain_name(re.split(r"[\\/]", entry.strip())[-1])


def song_paths(folder: Path) -> list[Path]:
    try:
        present = {plain_name(path.name): path for path in tensor_files_in(folder)}
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder ({error.strerror}); check the path") from error
    if not present:
        raise InputError(why_no_songs(folder))
    manifest = folder / MANIFEST_FILE
    if not manifest.exists():
        return [present[name] for name in sorted(present)]
    remedy = "mend it, or delete it to train on every .pt file"
    entries = read_json(manifest, remedy).get("samples")
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise InputError(f'{manifest} needs a list of file names under "samples"; {remedy}')
    any_case = {name.casefold(): name for name in sorted(present)}
    names = [name if name in present else any_case.get(name.casefold(), name) for name in map(listed_name, entries)]
    if not (chosen := sorted(present.keys() & names)):
        raise InputError(f"{manifest} names none of the files beside it ({listing(sorted(present))}); {remedy}")
    if gone := sorted(set(names) - present.keys()):
        warn(f"{manifest} names files that are not there: {listing(gone, 50)}")
    if unlisted := sorted(present.keys() - set(names)):
        warn(f"{manifest} leaves out {listing(unlisted, 50)}; to train on every file, delete the manifest")
    if len(set(names)) < len(names):
        warn(f"{manifest} names some files more than once; each counts once")
    return [present[name] for name in chosen]


def load_pickle(path: Path) -> Any:
    """Mapped rather than read, so that shapes can be judged before any value is in memory."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # damaged bytes can make an unpickler raise anything
        if is_lfs_pointer(path):
            raise InputError("it is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"its pickle needs code ({needed[1]}), which is never run; make it again") from error
        if isinstance(error, OSError) and not os.access(path, os.R_OK):
            raise InputError(f"it cannot be opened ({error.strerror}); check the file and its permissions") from error
        raise InputError("it is cut off, damaged or not a tensor file; copy or make it again") from error


def stored_tensor(stored: dict[str, Any], key: str, axes: int) -> Tensor:
    tensor = stored.get(key)
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise InputError(f"it has no tensor {key}; make it again")
    if tensor.ndim == axes + 1 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim != axes or tensor.is_complex() or (axes == 2 and not tensor.is_floating_point()):
        raise InputError(f"{key} is {tensor.dtype} {list(tensor.shape)}, not {axes}-D real values; make it again")
    limit, unit = (MAX_CONDITION_ROWS, "rows") if key.startswith("encoder") else (MAX_FRAMES, "frames")
    if len(tensor) > limit:
        raise InputError(f"{key} has {len(tensor):,} {unit}, over the limit of {limit:,}; split or shorten the song")
    return tensor.detach()


def live_tensors(stored: Any, condition_width: int | None = None) -> SongTensors:
    if not isinstance(stored, dict):
        raise InputError(f"it holds a {type(stored).__name__}, not a song's tensors; move it out of the folder")
    values = {key: stored_tensor(stored, key, 2) for key in MASK_OF}
    masks = {key: stored_tensor(stored, key, 1) for key in MASK_OF.values()}
    live = []
    for (key, tensor), width in zip(
        values.items(), (LATENT_CHANNELS, 2 * LATENT_CHANNELS, condition_width), strict=True
    ):
        mask = masks[MASK_OF[key]].float()
        if width and tensor.shape[1] != width:
            raise InputError(f"{key} is {tensor.shape[1]} wide, but the model needs {width}; make it for this model")
        if len(tensor) != len(mask):
            raise InputError(f"{key} has {len(tensor)} rows, but {MASK_OF[key]} has {len(mask)}; make it again")
        if not mask.any() or not ((mask == 0) | (mask == 1)).all():
            raise InputError(f"{MASK_OF[key]} must hold only 0 and 1, and at least one 1; make it again")
        live.append(tensor.float()[mask.bool()].contiguous())
        if not live[-1].isfinite().all():
            raise InputError(f"{key} holds NaN or infinity; make it again, in bf16 or fp32")
    return SongTensors(*live)


def metadata_of(stored: dict[str, Any]) -> dict[str, Any]:
    metadata = stored.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def has_trigger(caption: str, tag: str) -> bool:
    return re.search(rf"(^|,)\s*{re.escape(tag)}\s*(,|$)", caption) is not None


def caption_of(metadata: dict[str, Any]) -> str:
    """The official app keeps the trigger word inside the caption; its command line and Side-Step keep it apart."""
    caption, tag = (str(metadata.get(key) or "").strip() for key in ("caption", "custom_tag"))
    if not tag or has_trigger(caption, tag):
        return caption
    return f"{tag}, {caption}" if caption else tag


def check_song(path: Path, condition_width: int | None) -> Song:
    stored = load_pickle(path)
    live = live_tensors(stored, condition_width)
    metadata = metadata_of(stored)
    leaks = bool(live.latents.any()) and torch.equal(live.context[:, :LATENT_CHANNELS], live.latents)
    return Song(
        path,
        plain_name(path.name),
        frames=len(live.latents),
        rows=len(live.condition),
        condition_width=live.condition.shape[1],
        masked_frames=stored["attention_mask"].numel() - len(live.latents),
        masked_rows=stored["encoder_attention_mask"].numel() - len(live.condition),
        checksum=live.checksum(),
        caption=plain_name(" ".join(caption_of(metadata).split())[:300]),
        family=str(metadata["model_family"]) if "model_family" in metadata else None,
        leaks_target=leaks or metadata.get("preprocess_mode") == "lokr",
    )


def check_songs(paths: list[Path], condition_width: int | None) -> tuple[list[Song], list[str]]:
    """The good songs, and a line for each bad file."""
    songs, problems = [], []
    for path in progress_bar(paths, "Checking songs"):
        try:
            songs.append(check_song(path, condition_width))
        except InputError as error:
            problems.append(f"{path.name}: {error}")
    return songs, problems


def doubts_about(songs: list[Song], model: ModelConfig | None) -> list[str]:
    doubts = []
    if leaking := [song.name for song in songs if song.leaks_target]:
        doubts.append(
            f'the context of {listing(leaking)} is the target itself (the official "lokr" preprocessing). The answer '
            "leaks into the input, so the loss falls while little style is learned. To repair the tensors, give "
            "their folder to the `prepare` command."
        )
    if model and (others := [song for song in songs if song.family not in (None, model.family)]):
        doubts.append(
            f"{listing(song.name for song in others)} came from the {others[0].family} model, but this one is "
            f"{model.family} and reads conditions differently. Give their folder to `prepare` with this --model."
        )
    return doubts


def trainable_songs(paths: list[Path], model: ModelConfig | None, skip_invalid: bool) -> list[Song]:
    songs, problems = check_songs(paths, model.condition_width if model else None)
    if problems:
        report = "\n  ".join([f"{len(problems)} of {len(paths)} files in {paths[0].parent} are unusable:", *problems])
        if not songs or not skip_invalid:
            raise InputError(report + ("\nMend them, or add --skip-invalid to train on the rest." if songs else ""))
        warn(f"{report}\nThey are skipped.")
    for doubt in doubts_about(songs, model):
        warn(doubt)
    return songs
