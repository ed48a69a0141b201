"""A tensor folder: which of its files count, and whether each is a song that can be trained on."""

import contextlib
import hashlib
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .console import InputError, RunError, inline, listing, progress_bar, warn
from .decoder import LATENT_CHANNELS, ModelConfig
from .files import being_read, load_pickle, read_json

MANIFEST_FILE = "manifest.json"
UNFINISHED_PREPARE = ".unfinished"  # `prepare` keeps this folder among the tensors until it has finished
MAX_REPEATS = 9_999
MAX_FRAMES = 65_536
MAX_CONDITION_ROWS = 8_192
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff")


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
    name: str  # of its tensor file
    title: str  # of its audio file, if the tensors record it
    frames: int
    rows: int
    checksum: int
    audio_checksum: int  # of the latents alone
    caption: str
    trigger: str
    repeat: str  # as stored, because it is judged only when a flag asks for it
    family: str | None
    leaks_target: bool
    song_id: str  # `prepare` takes it from the audio, and the pieces of one song share it
    recording_id: str  # of a cue sheet's track: the song_id that its recording has when it is not cut into tracks
    hinted_rows: int  # 0 without hints
    hinted_checksum: int

    @property
    def has_hints(self) -> bool:
        return self.hinted_rows > 0

    def fingerprints(self) -> set[str]:
        """By these an adapter knows the song again under any name. They give away nothing of it."""
        return fingerprints([str(self.audio_checksum), self.song_id])


def fingerprints(facts: list[str]) -> set[str]:
    return {hashlib.sha256(fact.encode()).hexdigest()[:16] for fact in facts if fact}


# Finding the songs


def plain_name(name: str) -> str:
    """macOS stores accents apart from their letters, and a name need not be valid Unicode on Linux."""
    return unicodedata.normalize("NFC", name).encode("utf-8", "replace").decode()


def listed_name(entry: str) -> str:
    """A manifest's entries are often paths from another machine, so only the last part counts."""
    return plain_name(re.split(r"[\\/]", entry.strip())[-1])


def is_tensor_file(path: Path) -> bool:
    name = path.name.lower()
    is_litter = name.startswith("._") or name.endswith(".tmp.pt")
    return path.suffix.lower() == ".pt" and not is_litter and not path.is_dir()


def tensor_files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if is_tensor_file(path)]


def why_no_songs(folder: Path) -> str:
    files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    inner_folders = sorted({str(file.parent) for file in files if is_tensor_file(file)})
    if inner_folders:
        return f"{folder} holds no tensor files, but there are some in {listing(inner_folders)}; name that folder"
    audio_count = sum(file.suffix.lower() in AUDIO_SUFFIXES for file in files)
    if audio_count:
        return f"{folder} holds {audio_count} audio files and no tensors; make them with the `prepare` command first"
    found = listing(sorted(os.listdir(folder))) or "it is empty"
    return f"{folder} holds no .pt files ({found}); name the folder that `prepare` or the official app wrote"


def manifest_names(manifest: Path) -> list[str]:
    remedy = "mend it, or delete it to train on every .pt file"
    entries = read_json(manifest, remedy).get("samples")
    if isinstance(entries, list):
        # ComfyUI-FL lists objects in place of the names.
        names: list[Any] = [entry.get("filename") if isinstance(entry, dict) else entry for entry in entries]
        if all(isinstance(name, str) for name in names):
            return [listed_name(name) for name in names]
    raise InputError(f'{manifest} needs a list of file names under "samples"; {remedy}')


def listed_songs(folder: Path) -> tuple[list[Path], list[str]]:
    """The files that count, and a line for each thing in the folder that may not be as its owner thinks."""
    try:
        present = {plain_name(path.name): path for path in tensor_files_in(folder)}
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder ({error.strerror}); check the path") from error
    if not present:
        raise InputError(why_no_songs(folder))
    doubts = []
    if (folder / "fisher_map.json").exists():
        doubts.append(f"{folder / 'fisher_map.json'} is not used: every layer gets the same rank, from --rank")
    manifest = folder / MANIFEST_FILE
    if not manifest.exists():
        return [present[name] for name in sorted(present)], doubts

    in_any_case = {name.casefold(): name for name in sorted(present)}
    listed = [name if name in present else in_any_case.get(name.casefold(), name) for name in manifest_names(manifest)]
    chosen = sorted(present.keys() & listed)
    if not chosen:
        raise InputError(
            f"{manifest} names none of the files beside it ({listing(sorted(present))}); "
            "mend it, or delete it to train on every .pt file"
        )
    if gone := sorted(set(listed) - present.keys()):
        doubts.append(f"{manifest} names files that are not there: {listing(gone, 50)}")
    if unlisted := sorted(present.keys() - set(listed)):
        doubts.append(
            f"{manifest} leaves out {listing(unlisted, 50)}; list them there to train on them, or delete them"
        )
    if len(set(listed)) < len(listed):
        doubts.append(f"{manifest} names some files more than once; each counts once")
    return [present[name] for name in chosen], doubts


def song_paths(folder: Path) -> list[Path]:
    paths, doubts = listed_songs(folder)
    for doubt in doubts:
        warn(doubt)
    return paths


# Reading and checking them


def stored_tensor(stored: dict[str, Any], key: str, axes: int) -> Tensor:
    tensor = stored.get(key)
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise InputError(f"it has no tensor {key}; make it again")
    if tensor.ndim == axes + 1 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim != axes or tensor.is_complex() or (axes == 2 and not tensor.is_floating_point()):
        raise InputError(f"{key} is {tensor.dtype} {list(tensor.shape)}, not {axes}-D real values; make it again")
    limit, unit = (MAX_CONDITION_ROWS, "rows") if "encoder" in key else (MAX_FRAMES, "frames")
    if len(tensor) > limit:
        raise InputError(f"{key} has {len(tensor):,} {unit}, over the limit of {limit:,}; split or shorten the song")
    return tensor.detach()


def live_values(stored: dict[str, Any], key: str, mask_key: str, width: int | None) -> Tensor:
    values = stored_tensor(stored, key, axes=2)
    mask = stored_tensor(stored, mask_key, axes=1).float()
    if width and values.shape[1] != width:
        raise InputError(f"{key} is {values.shape[1]} wide, but the model needs {width}; make it for this model")
    if len(values) != len(mask):
        raise InputError(f"{key} has {len(values)} rows, but {mask_key} has {len(mask)}; make it again")
    if not mask.any() or not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"{mask_key} must hold only 0 and 1, and at least one 1; make it again")
    live = values.float()[mask.bool()].contiguous()
    if not live.isfinite().all():
        raise InputError(f"{key} holds NaN or infinity; make it again, in bf16 or fp32")
    return live


def live_tensors(stored: Any, condition_width: int | None = None, hinted: bool = False) -> SongTensors:
    if not isinstance(stored, dict):
        raise InputError(f"it holds a {type(stored).__name__}, not a song's tensors; move it out of the folder")
    mode = "hinted_" if hinted else ""
    return SongTensors(
        latents=live_values(stored, "target_latents", "attention_mask", LATENT_CHANNELS),
        context=live_values(stored, f"{mode}context_latents", "attention_mask", 2 * LATENT_CHANNELS),
        condition=live_values(stored, f"{mode}encoder_hidden_states", f"{mode}encoder_attention_mask", condition_width),
    )


def metadata_of(stored: dict[str, Any]) -> dict[str, Any]:
    metadata = stored.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def one_line(value: object) -> str:
    return plain_name(" ".join(str(value or "").split())[:300])


def has_trigger(caption: str, trigger: str) -> bool:
    return re.search(rf"(^|,)\s*{re.escape(trigger)}\s*(,|$)", caption) is not None


def caption_of(metadata: dict[str, Any]) -> str:
    """The official app keeps the trigger word inside the caption. Its command line and Side-Step keep it apart."""
    caption = str(metadata.get("caption") or "").strip()
    trigger = str(metadata.get("custom_tag") or "").strip()
    if not trigger or has_trigger(caption, trigger):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def check_song(path: Path, condition_width: int | None) -> Song:
    stored = load_pickle(path)
    live = live_tensors(stored, condition_width)
    has_hints = any(str(key).startswith("hinted_") for key in stored)
    hinted = live_tensors(stored, live.condition.shape[1], hinted=True) if has_hints else None
    metadata = metadata_of(stored)
    context_is_target = bool(live.latents.any()) and torch.equal(live.context[:, :LATENT_CHANNELS], live.latents)
    return Song(
        path=path,
        name=plain_name(path.name),
        title=one_line(metadata.get("filename") or path.name),
        frames=len(live.latents),
        rows=len(live.condition),
        checksum=live.checksum(),
        audio_checksum=zlib.crc32(live.latents.numpy().data),
        caption=one_line(caption_of(metadata)),
        trigger=one_line(metadata.get("custom_tag")),
        repeat=one_line(metadata.get("repeat")),
        family=str(metadata["model_family"]) if "model_family" in metadata else None,
        leaks_target=context_is_target or metadata.get("preprocess_mode") == "lokr",
        song_id=one_line(metadata.get("song_id")),
        recording_id=one_line(metadata.get("recording_id")),
        hinted_rows=len(hinted.condition) if hinted else 0,
        hinted_checksum=hinted.checksum() if hinted else 0,
    )


def check_songs(paths: list[Path], condition_width: int | None) -> tuple[list[Song], list[str]]:
    """The good songs, and a line for each bad file."""
    songs = []
    problems = []
    for path in progress_bar(paths, "Checking songs"):
        try:
            songs.append(check_song(path, condition_width))
        except InputError as error:
            problems.append(f"{inline(path.name)}: {error}")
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
        if not songs:
            raise InputError(report)
        if not skip_invalid:
            raise InputError(f"{report}\nMend them, or add --skip-invalid to train on the rest.")
        warn(f"{report}\nThey are skipped.")
    for doubt in doubts_about(songs, model):
        warn(doubt)
    copies = Counter(song.audio_checksum for song in songs)
    if twins := [song for song in songs if copies[song.audio_checksum] > 1]:
        warn(f"{listing(song.title for song in twins)} hold the same audio more than once; keep one of each")
    return songs


@contextlib.contextmanager
def song_files_in_use(tensor_dir: str) -> Iterator[list[Path]]:
    """Yields the folder's song files, which `prepare` leaves alone until the block ends."""
    folder = Path(tensor_dir)
    with being_read(folder):
        if (folder / UNFINISHED_PREPARE).exists():
            raise InputError(
                f"`prepare` has not finished {folder}, so songs may be missing or have old captions; "
                "finish `prepare` first, by running the same command again"
            )
        yield song_paths(folder)


def reread(song: Song, hinted: bool) -> SongTensors:
    try:
        tensors = live_tensors(load_pickle(song.path), hinted=hinted)
    except InputError as error:
        raise RunError(f"{song.path} was good at the start, but now {error}") from error
    if tensors.checksum() != (song.hinted_checksum if hinted else song.checksum):
        raise RunError(f"{song.path} changed during the run; put it back, or resume with --allow-changed-songs")
    return tensors
