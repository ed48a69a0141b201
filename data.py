"""Turning songs into examples: listing and checking them, the split, and every random draw.

Each draw follows from the seed and the position in the run, so none needs saving.
"""

import enum
import functools
import hashlib
import math
import os
import pickle
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .checkpoint import LearnedRecord, RunIdentity
from .decoder import FRAMES_PER_SECOND, LATENT_CHANNELS, SILENCE_FILE, Conditions, ModelConfig, Source
from .runtime import (
    InputError,
    RunError,
    format_command,
    inline,
    is_lfs_pointer,
    listing,
    process_info,
    progress_bar,
    read_json,
    retry_if_locked,
    shard_for_rank,
    warn,
)
from .settings import (
    DEFAULT_VAL_SPLIT,
    FEWEST_SONGS_TO_SPLIT,
    MAX_REPEATS,
    ResolvedConfig,
    SplitSize,
    TrainConfig,
    parse_number,
    settings_of,
    shape_of,
    validation_interval,
)

MANIFEST_FILE = "manifest.json"
UNFINISHED_PREPARE = ".unfinished"  # `prepare` keeps this folder among the tensors until it has finished
MAX_FRAMES = 65_536
MAX_CONDITION_ROWS = 8_192
MAX_WIDTH = 8_192  # the published models' conditions are 2,048 wide
MAX_EPOCH_ITEMS = 10_000_000
# What training reads of a song's metadata.
METADATA_TEXTS = (
    "filename", "caption", "custom_tag", "repeat", "model", "model_family", "preprocess_mode",
    "song_id", "song_group", "recording_id",
)  # fmt: skip
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff")


SongMapping = Mapping[str, Any]  # from a song's name to a dict with the keys of a tensor file


class SongTensors(NamedTuple):
    """A song's tensors without their padding, in fp32."""

    latents: Tensor  # [T, 64]
    context: Tensor  # [T, 128]
    condition: Tensor  # [rows, condition width]

    def checksum(self) -> int:
        return sum(zlib.crc32(tensor.numpy().data, place) for place, tensor in enumerate(self))


@dataclass(frozen=True)
class Song:
    """What stays in memory of a checked song. Its tensors are read again for each use."""

    load: Callable[[], Any] = field(compare=False)  # returns its tensors and metadata
    location: str  # its file, or its place in the caller's mapping
    name: str  # its key in the mapping, which for a folder is the name of its file
    title: str  # of its audio file, if the tensors record it
    frames: int
    rows: int
    condition_width: int
    checksum: int
    audio_checksum: int  # of the latents alone
    caption: str
    trigger: str
    repeat: str  # as stored, because it is judged only when a flag asks for it
    model: str  # whose encoder made the condition, if the tensors record it
    family: str | None
    leaks_target: bool
    song_id: str  # `prepare` takes it from the audio, and the pieces of one song share it
    song_group: str  # shared by the copies of one song in other formats
    recording_id: str  # of a cue sheet's track: the song_id that its recording has when it is not cut into tracks
    hinted_rows: int  # 0 without hints
    hinted_checksum: int

    @property
    def has_hints(self) -> bool:
        return self.hinted_rows > 0


# Listing the songs


def normalize_name(name: str) -> str:
    """Return a name in one Unicode form. macOS stores accents apart from letters, and Linux allows any bytes."""
    return unicodedata.normalize("NFC", name).encode("utf-8", "replace").decode()


def manifest_entry_name(entry: str) -> str:
    """Return the file name in a manifest's entry, which is often a path from another machine."""
    return normalize_name(re.split(r"[\\/]", entry.strip())[-1])


def is_tensor_file(path: Path) -> bool:
    name = path.name.lower()
    is_litter = name.startswith("._") or name.endswith(".tmp.pt")
    return path.suffix.lower() == ".pt" and not is_litter and not path.is_dir()


def tensor_files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if is_tensor_file(path)]


def explain_missing_songs(folder: Path) -> str:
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
            return [manifest_entry_name(name) for name in names]
    raise InputError(f'{manifest} needs a list of file names under "samples"; {remedy}')


def listed_songs(folder: Path) -> tuple[list[Path], list[str]]:
    """Return a folder's tensor files, as its manifest chooses them, and a warning for each thing that may surprise its
    owner.
    """
    try:
        present = {normalize_name(path.name): path for path in tensor_files_in(folder)}
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder ({error.strerror}); check the path") from error
    if not present:
        raise InputError(explain_missing_songs(folder))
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


class TensorFiles(Mapping[str, Any]):
    """The songs of a tensor folder, by name. Each is read from its file whenever it is asked for."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.folder = folder
        self.files = {normalize_name(file.name): file for file in files}

    def __getitem__(self, name: str) -> Any:
        return load_pickle(self.files[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def open_tensor_dir(tensor_dir: str) -> TensorFiles:
    folder = Path(tensor_dir)
    if (folder / UNFINISHED_PREPARE).exists():
        raise InputError(
            f"`prepare` has not finished {tensor_dir}, so songs may be missing or have old captions; "
            "finish `prepare` first, by running the same command again"
        )
    return TensorFiles(folder, song_paths(folder))


def load_pickle(path: Path) -> Any:
    """Load a tensor file without running code. It is memory-mapped, so that shapes can be judged before any value is
    read.
    """
    try:
        # While it is open here, no other program can shut readers out.
        with retry_if_locked(path.open, "rb"), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except PermissionError:  # says nothing of the song, which must be neither skipped nor made again
        raise
    except Exception as error:  # damaged bytes can make an unpickler raise anything
        if is_lfs_pointer(path):
            raise InputError("it is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        needed_code = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed_code:
            raise InputError(f"its pickle needs code ({needed_code[1]}), which is never run; make it again") from error
        if isinstance(error, FileNotFoundError):
            raise InputError(f"it cannot be opened ({error.strerror})") from error
        raise InputError("it is cut off, damaged or not a tensor file; copy or make it again") from error


def stored_tensor(stored: Mapping[str, Any], key: str, axes: int) -> Tensor:
    """Return one tensor of a song, after checking its type and size."""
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
    if axes == 2 and tensor.shape[1] > MAX_WIDTH:
        raise InputError(f"{key} is {tensor.shape[1]:,} wide, over the limit of {MAX_WIDTH:,}; make it again")
    return tensor.detach().cpu()


def unpadded_values(stored: Mapping[str, Any], key: str, mask_key: str, width: int | None) -> Tensor:
    """Return the rows of a song's tensor that its mask marks as real, in fp32."""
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


def unpadded_tensors(stored: Any, condition_width: int | None = None, hinted: bool = False) -> SongTensors:
    if not isinstance(stored, Mapping):
        raise InputError(f"it holds a {type(stored).__name__}, not a song's tensors; move it out of the folder")
    mode = "hinted_" if hinted else ""
    return SongTensors(
        latents=unpadded_values(stored, "target_latents", "attention_mask", LATENT_CHANNELS),
        context=unpadded_values(stored, f"{mode}context_latents", "attention_mask", 2 * LATENT_CHANNELS),
        condition=unpadded_values(
            stored, f"{mode}encoder_hidden_states", f"{mode}encoder_attention_mask", condition_width
        ),
    )


def metadata_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    metadata = stored.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def one_line(value: object) -> str:
    return normalize_name(" ".join(str(value or "").split())[:300])


def has_trigger(caption: str, trigger: str) -> bool:
    return re.search(rf"(^|,)\s*{re.escape(trigger)}\s*(,|$)", caption) is not None


def caption_of(metadata: dict[str, Any]) -> str:
    """Return the caption with its trigger word. The official app stores them together, but its command line and Side-
    Step store them apart.
    """
    caption = str(metadata.get("caption") or "").strip()
    trigger = str(metadata.get("custom_tag") or "").strip()
    if not trigger or has_trigger(caption, trigger):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def check_song(songs: SongMapping, name: str) -> Song:
    stored = songs[name]
    live = unpadded_tensors(stored)
    has_hints = any(str(key).startswith("hinted_") for key in stored)
    hinted = unpadded_tensors(stored, live.condition.shape[1], hinted=True) if has_hints else None
    metadata = metadata_of(stored)
    if wrong := [key for key in METADATA_TEXTS if isinstance(metadata.get(key), Tensor | np.ndarray)]:
        raise InputError(f"its metadata has an array as {listing(wrong)}, where text belongs; make it again")
    context_is_target = bool(live.latents.any()) and torch.equal(live.context[:, :LATENT_CHANNELS], live.latents)
    return Song(
        load=lambda: songs[name],
        location=str(songs.files[name]) if isinstance(songs, TensorFiles) else f"songs[{name!r}]",
        name=name,
        title=one_line(metadata.get("filename") or name),
        frames=len(live.latents),
        rows=len(live.condition),
        condition_width=live.condition.shape[1],
        checksum=live.checksum(),
        audio_checksum=zlib.crc32(live.latents.numpy().data),
        caption=one_line(caption_of(metadata)),
        trigger=one_line(metadata.get("custom_tag")),
        repeat=one_line(metadata.get("repeat")),
        model=one_line(metadata.get("model")),
        family=str(metadata["model_family"]) if "model_family" in metadata else None,
        leaks_target=context_is_target or metadata.get("preprocess_mode") == "lokr",
        song_id=one_line(metadata.get("song_id")),
        song_group=one_line(metadata.get("song_group")),
        recording_id=one_line(metadata.get("recording_id")),
        hinted_rows=len(hinted.condition) if hinted else 0,
        hinted_checksum=hinted.checksum() if hinted else 0,
    )


class CheckedSongs(NamedTuple):
    good: list[Song]  # sorted by name
    problems: list[str]  # one line for each bad song
    description: str  # of all of them, for a message


def check_songs(songs: SongMapping) -> CheckedSongs:
    """Read every song once, and sort the good ones from the bad. A folder and a caller's mapping are treated alike."""
    if not isinstance(songs, Mapping) or not songs or not all(isinstance(name, str) for name in songs):
        raise InputError("`songs` must map at least one name, as text, to a dict with the keys of a tensor file")
    good = []
    problems = []
    for name in progress_bar(sorted(songs), "Checking songs"):
        try:
            good.append(check_song(songs, name))
        except InputError as error:
            problems.append(f"{inline(name)}: {error}")
    description = f"files in {songs.folder}" if isinstance(songs, TensorFiles) else "given songs"
    return CheckedSongs(good, problems, description)


def song_warnings(songs: list[Song]) -> list[str]:
    doubts = []
    if leaking := [song.name for song in songs if song.leaks_target]:
        doubts.append(
            f'the context of {listing(leaking)} is the target itself (the official "lokr" preprocessing). The answer '
            "would leak into the input, so a new run puts silence in its place. To repair the tensors for good, "
            "give their folder to the `prepare` command."
        )
    return doubts


def usable_songs(checked: CheckedSongs, model: ModelConfig, skip: bool) -> list[Song]:
    """Return the songs that fit the model. Bad songs are an error, unless `skip` says to leave them out."""
    songs, problems, description = checked
    file_count = len(songs) + len(problems)
    fitting = [song for song in songs if model.condition_width in (0, song.condition_width)]
    problems = problems + [
        f"{inline(song.name)}: encoder_hidden_states is {song.condition_width} wide, "
        f"but the model needs {model.condition_width}; make it for this model"
        for song in songs
        if model.condition_width not in (0, song.condition_width)
    ]
    if problems:
        report = "\n  ".join([f"{len(problems)} of {file_count} {description} are unusable:", *problems])
        if not fitting:
            raise InputError(report)
        if not skip:
            raise InputError(f"{report}\nMend them, or add --skip-invalid to train on the rest.")
        warn(f"{report}\nThey are skipped.")
    for doubt in song_warnings(fitting):
        warn(doubt)
    copies = Counter(song.audio_checksum for song in fitting)
    if twins := [song for song in fitting if copies[song.audio_checksum] > 1]:
        warn(f"{listing(song.title for song in twins)} hold the same audio more than once; keep one of each")
    return fitting


def check_family(songs: list[Song], model: ModelConfig) -> None:
    """Raise if songs were prepared for 2B and the model is XL, or the reverse."""
    if model.hidden_size and (others := [song for song in songs if song.family not in (None, model.family)]):
        raise InputError(
            f"{listing(song.name for song in others)} came from the {others[0].family} model, but this one is "
            f"{model.family} and reads conditions differently. Give their folder to `prepare` with this --model."
        )


def silence_for(songs: list[Song], source: Source | None) -> Tensor | None:
    """Return the model's latents of silence, [frames, 64], if they must replace a context that leaks the target."""
    if not any(song.leaks_target for song in songs):
        return None
    if source is None or source.path.is_file():
        raise InputError("repairing those contexts needs a model's folder; give the songs' folder to `prepare` first")
    silence = load_pickle(source.file(SILENCE_FILE))[0].T.float()
    return silence.repeat(math.ceil(max(song.frames for song in songs) / len(silence)), 1)


def reread(song: Song, hinted: bool) -> SongTensors:
    """Read a song's tensors for use, and raise if they have changed since the run checked them."""
    try:
        tensors = unpadded_tensors(song.load(), hinted=hinted)
    except InputError as error:
        raise RunError(f"{song.location} was good at the start, but now {error}") from error
    except PermissionError as error:
        raise RunError(str(error)) from error
    if tensors.checksum() != (song.hinted_checksum if hinted else song.checksum):
        raise RunError(f"{song.location} changed during the run; put it back, or resume with --allow-changed-songs")
    return tensors


# Random streams and timesteps


class Stream(enum.IntEnum):
    """Separate random streams, so that turning one feature on leaves the others' draws as they were."""

    ORDER = 1
    SPLIT = 2
    TRAIN = 3
    VALIDATE = 4
    PRESERVE = 5
    PRESERVE_ORDER = 6
    HINTS = 7


def random_stream(seed: int, stream: Stream, epoch: int = 0, song: int = 0, draw: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, epoch, song, draw])


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def turbo_timesteps(shift: float) -> list[float]:
    """Return the eight timesteps of turbo's sampler, from pure noise down."""
    even = [step / 8 for step in range(8, 0, -1)]
    return [shift * u / (1 + (shift - 1) * u) for u in even]


def draw_timestep(rng: np.random.Generator, config: ResolvedConfig, model: ModelConfig) -> float:
    """Draw one of turbo's eight timesteps, or the larger of two logit-normal samples, as in pretraining."""
    if config.timestep_mode == "discrete":
        return turbo_timesteps(config.shift)[rng.integers(8)]
    return sigmoid(rng.normal(model.timestep_mu, model.timestep_sigma, 2).max())


def validation_timesteps(config: ResolvedConfig, model: ModelConfig) -> list[float]:
    """Return eight fixed timesteps that represent the training distribution.

    They are turbo's own, or the median of each of eight equally likely ranges.
    """
    if config.timestep_mode == "discrete":
        return sorted(turbo_timesteps(config.shift))
    # The larger of two draws has the square of one draw's distribution function.
    quantiles = [math.sqrt((eighth + 0.5) / 8) for eighth in range(8)]
    return [sigmoid(NormalDist(model.timestep_mu, model.timestep_sigma).inv_cdf(one)) for one in quantiles]


# The split. Its one rule: what shares audio with a learned song is never held out.

NOTHING_LEARNED: LearnedRecord = {"songs": [], "recordings": [], "held_out": [], "without_id": [], "complete": True}


def fingerprints(*facts: object) -> set[str]:
    return {hashlib.sha256(str(fact).encode()).hexdigest()[:16] for fact in facts if fact}


def song_fingerprints(songs: list[Song]) -> set[str]:
    """Return the fingerprints by which these songs are recognised under any name."""
    return {mark for song in songs for mark in fingerprints(song.audio_checksum, song.song_id)}


def audio_fingerprints(songs: list[Song]) -> set[str]:
    """Return fingerprints that songs have in common if they share audio. Without a song_group, a.mp3 counts as a copy
    of a.flac.
    """
    groups = [song.song_group or re.sub(r"\.[a-z]\w{1,3}$", "", song.title.casefold()) for song in songs]
    return song_fingerprints(songs) | fingerprints(*groups)


def recording_fingerprints(songs: list[Song]) -> set[str]:
    """Return the fingerprints of the whole recordings from which these tracks were cut."""
    return fingerprints(*(song.recording_id for song in songs))


def audio_groups(songs: list[Song], seed: int) -> list[list[Song]]:
    """Return the songs in the split's random order, grouped so that all that share audio are together."""
    leaders: dict[str, str] = {}

    def leader_of(mark: str) -> str:
        while leaders.setdefault(mark, mark) != mark:
            mark = leaders[mark]
        return mark

    uncut = song_fingerprints(songs)
    for song in songs:
        first, *others = sorted(audio_fingerprints([song]) | (recording_fingerprints([song]) & uncut))
        for mark in others:
            leaders[leader_of(mark)] = leader_of(first)
    groups = defaultdict(list)
    for number in random_stream(seed, Stream.SPLIT).permutation(len(songs)):
        groups[leader_of(min(audio_fingerprints([songs[number]])))].append(songs[number])
    return list(groups.values())


def repeats_of(song: Song, config: TrainConfig) -> int:
    if not (config.song_repeats and song.repeat):
        return config.dataset_repeats
    wrong = f"the repeat stored in {song.location} cannot be {song.repeat!r}"
    return config.dataset_repeats * int(parse_number(song.repeat, int, wrong, least=1, most=MAX_REPEATS))


class Split:
    """Which songs are trained on and how often, and which are validated."""

    def __init__(self, songs: list[Song], held_out: list[Song], config: TrainConfig) -> None:
        self.songs = songs  # all of them, sorted by name
        self.held_out = sorted(held_out, key=lambda song: song.name)
        held_out_names = {song.name for song in held_out}
        self.repeats = {song: repeats_of(song, config) for song in songs if song.name not in held_out_names}
        if sum(self.repeats.values()) > MAX_EPOCH_ITEMS:
            raise InputError(f"the repeats make an epoch longer than the limit of {MAX_EPOCH_ITEMS:,}; lower them")
        # With no song held out, two learned ones show whether the adapter learns or is damaged.
        self.validated = self.held_out or [group[0] for group in audio_groups(songs, config.seed)[:2]]
        self.size = SplitSize(
            epoch_items=sum(self.repeats.values()),
            held_out=len(held_out),
            validation_items=sum(1 + song.has_hints for song in self.validated),
            songs_per_update=config.batch_size * config.gradient_accumulation * process_info().world_size,
        )


def split_songs(songs: list[Song], config: TrainConfig, before: LearnedRecord) -> Split:
    """Split a new run's songs. By default a tenth is held out, if there are ten and the run is long enough to validate.

    before: what the adapter of --init-from has learned, none of which is held out now.
    """
    if config.val_split:
        split = Split(songs, choose_held_out(songs, config.val_split, config.seed, before), config)
        if not split.held_out:
            warn("no song can be held out, since the adapter has learned them; add two or more new ones")
        return split
    distinct_songs = len(audio_groups(songs, config.seed))
    if config.val_split is None and distinct_songs >= FEWEST_SONGS_TO_SPLIT:
        share = DEFAULT_VAL_SPLIT * distinct_songs / len(songs)
        split = Split(songs, choose_held_out(songs, share, config.seed, before), config)
        if validation_interval(config, split.size):
            return split
    return Split(songs, [], config)


def choose_held_out(songs: list[Song], share: float, seed: int, before: LearnedRecord) -> list[Song]:
    """Return the songs to hold out: those of an earlier split, and this share of the new ones, but never all."""
    learned = set(before["songs"])
    recordings = set(before["recordings"])
    once_held_out = set(before["held_out"])
    held_out: list[Song] = []
    new_groups = []
    for group in audio_groups(songs, seed):
        if (audio_fingerprints(group) | recording_fingerprints(group)) & learned or song_fingerprints(
            group
        ) & recordings:
            continue
        if song_fingerprints(group) & once_held_out:
            held_out += group
        elif not recording_fingerprints(group) & recordings:  # else it may be a learned track that is now cut elsewhere
            new_groups.append(group)
    wanted = max(1, len(held_out) + round(sum(map(len, new_groups)) * share))
    new_groups.sort(key=lambda group: len(group) > 1)  # single songs first, which come nearest to the share
    while len(held_out) < wanted and len(new_groups) > 1:
        held_out += new_groups.pop(0)
    if len(held_out) == len(songs) or (len(held_out) < wanted and not learned):
        raise InputError(
            f"--val-split {share} leaves none of the {len(songs)} songs to train on, since copies and "
            "pieces of a song stay together; lower it, or add songs"
        )
    return held_out


def learned_before_run(recorded: LearnedRecord | None, is_fresh: bool) -> LearnedRecord:
    """Return what the adapter has learned so far. Without a record, that is known only of a fresh one."""
    if recorded:
        return NOTHING_LEARNED | recorded
    return NOTHING_LEARNED | {"complete": is_fresh}


def learned_after(training: list[Song], held_out: list[Song], before: LearnedRecord) -> LearnedRecord:
    """Return the record of what the adapter will have learned, once it has trained on these songs too."""
    songs = audio_fingerprints(training).union(before["songs"])
    # Songs from other tools have no song_id, so we cannot recognise one that is prepared again under another name.
    without_id = song_fingerprints([song for song in training if not song.song_id]).union(before["without_id"])
    is_any_gone = bool(without_id - song_fingerprints(training + held_out))
    is_any_new = bool(song_fingerprints([song for song in held_out if song.song_id]) - set(before["held_out"]))
    is_leaking = bool(song_fingerprints(held_out) & songs)
    return {
        "songs": sorted(songs),
        "recordings": sorted(recording_fingerprints(training).union(before["recordings"])),
        "held_out": sorted(song_fingerprints(held_out).union(before["held_out"]) - songs),
        "without_id": sorted(without_id),
        "complete": before["complete"] and not (is_any_gone and is_any_new) and not is_leaking,
    }


# Examples


@dataclass
class Example:
    """One song with one sample of noise and one timestep, on the CPU."""

    song: Song
    stream: Stream  # TRAIN, PRESERVE or VALIDATE
    clean: Tensor  # [T, 64]
    context: Tensor  # [T, 128]
    condition: Tensor | None  # [rows, width], or None where it was dropped
    noise: Tensor  # [T, 64]
    t: float
    seed: int  # of dropout, and of whatever else its pass draws
    place: int = 0  # among the examples of its update, on all processes
    loss_weight: float = 1.0  # the weight of its loss in the loss of its update

    def with_loss(self, loss: float) -> "SongLoss":
        return SongLoss(self.place, self.song.name, self.t, self.stream is Stream.PRESERVE, loss)


class SongLoss(NamedTuple):
    """The loss of one example. Sorting puts those of all processes into the order of their update."""

    place: int
    song: str
    t: float
    is_preserved: bool
    loss: float


class Batch(NamedTuple):
    """The input of one pass, on the device and in fp32. No frame is padding."""

    clean: Tensor  # [B, T, 64]
    context: Tensor  # [B, T, 128]
    noise: Tensor  # [B, T, 64]
    t: Tensor  # [B]
    loss_weight: Tensor  # [B]
    conditions: Conditions
    is_preserved: bool  # whether its songs are from --preserve-dir


def to_batch(example: Example, null_condition: Tensor | None, device: torch.device) -> Batch:
    condition = null_condition if example.condition is None else example.condition
    values = (example.clean, example.context, example.noise, example.t, example.loss_weight, condition)
    clean, context, noise, t, loss_weight, conditions = (torch.as_tensor(value)[None].to(device) for value in values)
    return Batch(clean, context, noise, t, loss_weight, conditions, example.stream is Stream.PRESERVE)


class Dataset:
    """The run's songs, and the examples that they give at each position of each epoch."""

    def __init__(
        self, split: Split, preserved: list[Song], model: ModelConfig, config: ResolvedConfig, silence: Tensor | None
    ) -> None:
        """preserved: the songs of --preserve-dir. silence: what replaces a context that leaks the target."""
        self.songs = split.songs
        self.held_out = split.held_out
        self.validated = split.validated
        self.repeats = split.repeats  # its keys are the songs that are trained on
        self.preserved = preserved
        self.model = model
        self.config = config
        self.silence = silence
        # An item is a song's number, plus len(songs) for each repeat, so that every repeat has draws of its own.
        self.epoch_items = [
            number + repeat * len(self.songs)
            for number, song in enumerate(self.songs)
            for repeat in range(self.repeats.get(song, 0))
        ]
        self.songs_per_update = split.size.songs_per_update
        self.updates_per_epoch = split.size.updates_per_epoch

    def triggers(self) -> list[str]:
        """Return the trigger words of the songs that are trained on."""
        return sorted({song.trigger for song in self.repeats if song.trigger})

    def shuffled_items(self, epoch: int) -> list[int]:
        return random_stream(self.config.seed, Stream.ORDER, epoch).permutation(self.epoch_items).tolist()

    def frames_used(self, song: Song) -> int:
        """Return how many of a song's frames an example holds, which is fewer with --chunk-duration."""
        seconds = self.config.chunk_duration
        return min(song.frames, round(seconds * FRAMES_PER_SECOND)) if seconds else song.frames

    def read(self, song: Song, hinted: bool) -> SongTensors:
        tensors = reread(song, hinted)
        if song.leaks_target and not hinted and self.silence is not None:
            tensors.context[:, :LATENT_CHANNELS] = self.silence[: song.frames]
        return tensors

    def examples(
        self, song: Song, draws: int, stream: Stream, epoch: int, item: int, hint_ratio: float
    ) -> list[Example]:
        """Return `draws` examples of one song. They share one crop, and each has its own noise and timestep."""
        seed = self.config.seed
        read = functools.cache(functools.partial(self.read, song))
        frames = self.frames_used(song)
        start = int(random_stream(seed, stream, epoch, item).integers(song.frames - frames + 1))
        examples = []
        for draw in range(1, draws + 1):
            wants_hints = random_stream(seed, Stream.HINTS, epoch, item, draw).random() < hint_ratio
            latents, context, condition = read(wants_hints and song.has_hints)
            rng = random_stream(seed, stream, epoch, item, draw)
            noise = rng.standard_normal((frames, LATENT_CHANNELS), dtype=np.float32)
            is_dropped = rng.random() < self.config.cfg_ratio and stream is Stream.TRAIN
            example = Example(
                song=song,
                stream=stream,
                clean=latents[start : start + frames],
                context=context[start : start + frames],
                condition=None if is_dropped else condition,
                noise=torch.from_numpy(noise),
                t=float(draw_timestep(rng, self.config, self.model)),
                seed=int(rng.integers(2**62)),
            )
            examples.append(example)
        return examples

    def training_examples(self, items: list[int], epoch: int, position: int) -> list[Example]:
        """Return this process's share of one update's examples. position: how many of the epoch's items came before."""
        draws = self.config.noise_draws
        hint_ratio = self.config.hint_ratio
        examples = []
        preserved = []
        for slot, item in shard_for_rank(items):
            song = self.songs[item % len(self.songs)]
            for draw, example in enumerate(self.examples(song, draws, Stream.TRAIN, epoch, item, hint_ratio)):
                examples.append(replace(example, place=slot * draws + draw, loss_weight=1 / (len(items) * draws)))
            if self.preserved:
                partner = self.preserved_partner(epoch * len(self.epoch_items) + position + slot)
                (example,) = self.examples(partner, 1, Stream.PRESERVE, epoch, item, hint_ratio)
                preserved.append(replace(example, place=slot, loss_weight=self.config.preserve_weight / len(items)))
        return examples + preserved

    def preserved_partner(self, items_before: int) -> Song:
        """Return the song of --preserve-dir that goes with a training song. They take turns in shuffled laps."""
        lap, place = divmod(items_before, len(self.preserved))
        order = random_stream(self.config.seed, Stream.PRESERVE_ORDER, lap).permutation(len(self.preserved))
        return self.preserved[order[place]]

    def validation_examples(self, hinted: bool) -> Iterator[list[Example]]:
        """Yield each validated song's examples, with the same noise and timesteps at every validation."""
        timesteps = validation_timesteps(self.config, self.model)
        for slot, song in shard_for_rank([song for song in self.validated if song.has_hints or not hinted]):
            examples = self.examples(song, len(timesteps), Stream.VALIDATE, 0, self.songs.index(song), float(hinted))
            yield [replace(one, t=timesteps[draw], place=slot * 8 + draw) for draw, one in enumerate(examples)]


# What a run checks and records of its songs


def check_hints(songs: list[Song], config: ResolvedConfig) -> None:
    """Raise if hints are asked for and no song has any, and warn if only some songs lack them."""
    lacking = [song.title for song in songs if not song.has_hints]
    if not config.hint_ratio or not lacking:
        return
    remedy = "The `prepare` command makes them."
    if config.tensor_dir:
        words = ["acestep-lora", "prepare", config.tensor_dir, "--tensor-dir", config.tensor_dir, "--hints"]
        words += ["--model", config.model or "turbo"]
        words += ["--checkpoint-dir", config.checkpoint_dir] if config.checkpoint_dir else []
        remedy = f"To make them, run:\n{format_command(words)}"
    if len(lacking) == len(songs):
        raise InputError(f"--hint-ratio is {config.hint_ratio:g}, but no song has hints. {remedy}")
    warn(f"{listing(lacking, 50)} lack hints, and are always used without. {remedy}")


def identity_of(config: ResolvedConfig, data: Dataset, targets: list[str], before: LearnedRecord) -> RunIdentity:
    """Return what a checkpoint must share with the run that resumes it. The base model is added once it is loaded."""
    songs = {song.name: song for song in data.songs}
    songs |= {f"--preserve-dir's {song.name}": song for song in data.preserved}
    return {
        "shape": shape_of(config),
        "targets": targets,
        "fixed": settings_of(config, ["seed", "val_split", "optimizer_type"]),
        "window_size": data.songs_per_update,
        "songs": {name: song.checksum for name, song in songs.items()},
        "hints": {name: song.hinted_checksum for name, song in songs.items() if config.hint_ratio},
        "held_out": [song.name for song in data.held_out],
        "repeats": {song.name: count for song, count in data.repeats.items() if count > 1},
        "repairs_contexts": data.silence is not None,
        "learned": learned_after(list(data.repeats), data.held_out, before),
    }
