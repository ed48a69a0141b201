"""From a tensor folder to batches. Every draw follows from the seed and the position, so none needs saving."""

import contextlib
import enum
import math
import os
import pickle
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .console import InputError, RunError, inline, launch, listing, progress_bar, warn
from .decoder import FRAMES_PER_SECOND, LATENT_CHANNELS, ModelConfig
from .files import being_read, is_lfs_pointer, read_json
from .options import TrainConfig, checked_number

MANIFEST_FILE = "manifest.json"
UNFINISHED_PREPARE = ".unfinished"  # `prepare` keeps this folder among the tensors until it has finished
# Validating a song is eight forward passes, about the work of four training passes, and gets a tenth of the time.
PASSES_FOR_EACH_HELD_OUT_SONG = 40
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
    condition_width: int
    masked_frames: int
    masked_rows: int
    checksum: int
    audio_checksum: int  # of the latents alone
    caption: str
    trigger: str
    repeat: str  # as stored, because it is judged only when a flag asks for it
    family: str | None
    leaks_target: bool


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

    in_any_case = {name.casefold(): name for name in sorted(present)}
    listed = [name if name in present else in_any_case.get(name.casefold(), name) for name in manifest_names(manifest)]
    chosen = sorted(present.keys() & listed)
    if not chosen:
        raise InputError(
            f"{manifest} names none of the files beside it ({listing(sorted(present))}); "
            "mend it, or delete it to train on every .pt file"
        )
    if gone := sorted(set(listed) - present.keys()):
        warn(f"{manifest} names files that are not there: {listing(gone, 50)}")
    if unlisted := sorted(present.keys() - set(listed)):
        warn(f"{manifest} leaves out {listing(unlisted, 50)}; to train on every file, delete the manifest")
    if len(set(listed)) < len(listed):
        warn(f"{manifest} names some files more than once; each counts once")
    return [present[name] for name in chosen]


# Reading and checking them


def load_pickle(path: Path) -> Any:
    """Mapped rather than read, so that shapes can be judged before any value is in memory."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # damaged bytes can make an unpickler raise anything
        if is_lfs_pointer(path):
            raise InputError("it is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        needed_code = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed_code:
            raise InputError(f"its pickle needs code ({needed_code[1]}), which is never run; make it again") from error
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


def live_tensors(stored: Any, condition_width: int | None = None) -> SongTensors:
    if not isinstance(stored, dict):
        raise InputError(f"it holds a {type(stored).__name__}, not a song's tensors; move it out of the folder")
    return SongTensors(
        latents=live_values(stored, "target_latents", "attention_mask", LATENT_CHANNELS),
        context=live_values(stored, "context_latents", "attention_mask", 2 * LATENT_CHANNELS),
        condition=live_values(stored, "encoder_hidden_states", "encoder_attention_mask", condition_width),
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
    metadata = metadata_of(stored)
    context_is_target = bool(live.latents.any()) and torch.equal(live.context[:, :LATENT_CHANNELS], live.latents)
    return Song(
        path=path,
        name=plain_name(path.name),
        title=one_line(metadata.get("filename") or path.name),
        frames=len(live.latents),
        rows=len(live.condition),
        condition_width=live.condition.shape[1],
        masked_frames=stored["attention_mask"].numel() - len(live.latents),
        masked_rows=stored["encoder_attention_mask"].numel() - len(live.condition),
        checksum=live.checksum(),
        audio_checksum=zlib.crc32(live.latents.numpy().data),
        caption=one_line(caption_of(metadata)),
        trigger=one_line(metadata.get("custom_tag")),
        repeat=one_line(metadata.get("repeat")),
        family=str(metadata["model_family"]) if "model_family" in metadata else None,
        leaks_target=context_is_target or metadata.get("preprocess_mode") == "lokr",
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


def twins_among(songs: list[Song]) -> list[Song]:
    copies = Counter(song.audio_checksum for song in songs)
    return [song for song in songs if copies[song.audio_checksum] > 1]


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
    if twins := twins_among(songs):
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


def reread(song: Song) -> SongTensors:
    try:
        tensors = live_tensors(load_pickle(song.path))
    except InputError as error:
        raise RunError(f"{song.path} was good at the start, but now {error}") from error
    if tensors.checksum() != song.checksum:
        raise RunError(f"{song.path} changed during the run; put it back, or resume with --allow-changed-songs")
    return tensors


# Drawing batches


class Stream(enum.IntEnum):
    """Separate random streams, so that turning one feature on leaves the others' draws as they were."""

    ORDER = 1
    SPLIT = 2
    TRAIN = 3
    VALIDATE = 4
    PRESERVE = 5
    PRESERVE_ORDER = 6


def random_stream(seed: int, stream: Stream, epoch: int = 0, song: int = 0, draw: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, epoch, song, draw])


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@dataclass(frozen=True)
class Times:
    """Turbo's eight times, or the larger of two logit-normal draws, which is how the model was trained."""

    discrete: bool
    shift: float
    mu: float
    sigma: float

    def of_turbo(self) -> list[float]:
        """Those of its sampler, from pure noise down."""
        even = [step / 8 for step in range(8, 0, -1)]
        return [self.shift * u / (1 + (self.shift - 1) * u) for u in even]

    def draw(self, rng: np.random.Generator) -> float:
        if self.discrete:
            return self.of_turbo()[rng.integers(8)]
        return sigmoid(rng.normal(self.mu, self.sigma, 2).max())

    def for_validation(self) -> list[float]:
        """Eight times that each stand for an eighth of the draws."""
        if self.discrete:
            return sorted(self.of_turbo())
        # The larger of two draws has the square of one draw's distribution function.
        quantiles = [math.sqrt((eighth + 0.5) / 8) for eighth in range(8)]
        return [sigmoid(NormalDist(self.mu, self.sigma).inv_cdf(quantile)) for quantile in quantiles]


@dataclass
class Example:
    """One draw of noise and time for one song, on the CPU."""

    song: str
    clean: Tensor  # [T, 64]
    context: Tensor  # [T, 128]
    condition: Tensor | None  # [rows, width], or None where it was dropped
    noise: Tensor  # [T, 64]
    t: float
    dropout_seed: int
    place: int = 0  # among the examples of its window, on all processes
    share: float = 1.0  # of its loss in the loss of its window
    is_preserved: bool = False  # whether it is from --preserve-dir


class SongLoss(NamedTuple):
    """What became of an example. Sorted, those of all processes are in the order of their window."""

    place: int
    song: str
    t: float
    is_preserved: bool
    loss: float


class Batch(NamedTuple):
    """Examples of equal length, on the device and in fp32."""

    clean: Tensor  # [B, T, 64]
    context: Tensor  # [B, T, 128]
    noise: Tensor  # [B, T, 64]
    t: Tensor  # [B]
    share: Tensor  # [B]
    conditions: list[Tensor]  # B of [rows, width]

    def tensors(self) -> list[Tensor]:
        return [self.clean, self.context, self.noise, self.t, self.share, *self.conditions]

    def clone(self) -> "Batch":
        clean, context, noise, t, share, *conditions = (tensor.clone() for tensor in self.tensors())
        return Batch(clean, context, noise, t, share, conditions)


def to_batch(examples: list[Example], null_condition: Tensor | None, device: torch.device) -> Batch:
    def sent(tensor: Any) -> Tensor:
        if device.type != "cuda":
            return tensor.to(device)
        # From pinned memory the copy does not wait for earlier passes. Offloaded layers may have used all there is.
        with contextlib.suppress(RuntimeError):
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=True)

    return Batch(
        clean=sent(torch.stack([one.clean for one in examples])),
        context=sent(torch.stack([one.context for one in examples])),
        noise=sent(torch.stack([one.noise for one in examples])),
        t=sent(torch.tensor([one.t for one in examples])),
        share=sent(torch.tensor([one.share for one in examples])),
        conditions=[sent(null_condition if one.condition is None else one.condition) for one in examples],
    )


@dataclass
class Window:
    """The songs of one update. The batches hold only this process's share of them."""

    song_count: int
    batches: list[list[Example]]


class Load(NamedTuple):
    """The size of a batch."""

    songs: int
    frames: int  # of all its songs
    rows: int

    def tokens(self, sizes: ModelConfig) -> int:
        return self.songs * math.ceil(self.frames / self.songs / sizes.patch_size)


def prefetched(items: Iterator[Window]) -> Generator[Window, None, None]:
    """Reads one item ahead in a thread. Loader processes would restart each epoch on Windows."""
    with ThreadPoolExecutor(1, "prefetch") as reader:
        upcoming = reader.submit(next, items)
        while True:
            ready = upcoming.result()
            upcoming = reader.submit(next, items)
            yield ready


def choose_held_out(songs: list[Song], config: TrainConfig, minding_twins: bool = True) -> list[str]:
    """Their names. The same audio under two names must not be on both sides."""
    if not config.val_split:
        return []
    shuffled = [songs[number] for number in random_stream(config.seed, Stream.SPLIT).permutation(len(songs))]
    count = max(1, round(len(songs) * config.val_split))
    held_out = shuffled[:count]
    if minding_twins:
        twins = set(twins_among(songs))
        twins_last = sorted(shuffled, key=lambda song: song in twins)
        held_audio = {song.audio_checksum for song in twins_last[:count]}
        held_out = [song for song in songs if song.audio_checksum in held_audio]
    if len(held_out) >= len(songs):
        raise InputError(f"--val-split {config.val_split} leaves none of the {len(songs)} songs to train on; lower it")
    return sorted(song.name for song in held_out)


def repeats_of(song: Song, config: TrainConfig) -> int:
    if not (config.song_repeats and song.repeat):
        return config.dataset_repeats
    wrong = f"the repeat stored in {song.path} cannot be {song.repeat!r}"
    return config.dataset_repeats * int(checked_number(song.repeat, int, wrong, least=1, most=1000))


class Dataset:
    def __init__(
        self, songs: list[Song], held_out: list[str], preserved: list[Song], sizes: ModelConfig, config: TrainConfig
    ) -> None:
        self.songs = songs
        self.preserved = preserved
        assert config.shift is not None
        self.times = Times(config.timestep_mode == "discrete", config.shift, sizes.timestep_mu, sizes.timestep_sigma)
        self.config = config
        self.process = launch().rank
        self.processes = launch().processes
        self.songs_a_batch = config.batch_size
        self.window_size = config.batch_size * config.gradient_accumulation * self.processes
        self.held_out = [number for number, song in enumerate(songs) if song.name in held_out]
        self.training = [number for number, song in enumerate(songs) if song.name not in held_out]
        # A turn is a song's number, plus len(songs) for each repeat, so that every repeat has draws of its own.
        self.turns = [
            number + repeat * len(songs)
            for number in self.training
            for repeat in range(repeats_of(songs[number], config))
        ]
        self.windows_an_epoch = math.ceil(len(self.turns) / self.window_size)

    def song_of(self, turn: int) -> Song:
        return self.songs[turn % len(self.songs)]

    def validation_interval(self) -> int | None:
        if self.config.val_every or not self.held_out:
            return self.config.val_every
        passes_an_update = min(self.window_size, len(self.turns)) * self.config.noise_draws
        return math.ceil(PASSES_FOR_EACH_HELD_OUT_SONG * len(self.held_out) / passes_an_update)

    def shuffled_turns(self, epoch: int) -> list[int]:
        return random_stream(self.config.seed, Stream.ORDER, epoch).permutation(self.turns).tolist()

    def frames_used(self, song: Song) -> int:
        seconds = self.config.chunk_duration
        return min(song.frames, round(seconds * FRAMES_PER_SECOND)) if seconds else song.frames

    def examples(self, song: Song, draws: int, stream: Stream, epoch: int, turn: int) -> list[Example]:
        latents, context, condition = reread(song)
        frames = self.frames_used(song)
        start = int(random_stream(self.config.seed, stream, epoch, turn).integers(song.frames - frames + 1))
        examples = []
        for draw in range(1, draws + 1):
            rng = random_stream(self.config.seed, stream, epoch, turn, draw)
            noise = rng.standard_normal((frames, LATENT_CHANNELS), dtype=np.float32)
            is_dropped = rng.random() < (self.config.cfg_ratio or 0) and stream is Stream.TRAIN
            example = Example(
                song=song.name,
                clean=latents[start : start + frames],
                context=context[start : start + frames],
                condition=None if is_dropped else condition,
                noise=torch.from_numpy(noise),
                t=self.times.draw(rng),
                dropout_seed=int(rng.integers(2**62)),
                is_preserved=stream is Stream.PRESERVE,
            )
            examples.append(example)
        return examples

    def in_batches(self, examples: list[Example]) -> list[list[Example]]:
        """Only songs of equal length share a batch, so no frame is ever padded."""
        by_length = defaultdict(list)
        for example in examples:
            by_length[len(example.clean)].append(example)
        size = self.songs_a_batch
        return [alike[start : start + size] for alike in by_length.values() for start in range(0, len(alike), size)]

    def load_window(self, turns: list[int], epoch: int, position: int) -> Window:
        """position: how many of the epoch's turns came before these."""
        draws = self.config.noise_draws
        examples = []
        preserved = []
        for slot in range(self.process, len(turns), self.processes):
            turn = turns[slot]
            for draw, example in enumerate(self.examples(self.song_of(turn), draws, Stream.TRAIN, epoch, turn)):
                examples.append(replace(example, place=slot * draws + draw, share=1 / (len(turns) * draws)))
            if self.preserved:
                partner = self.preserved_partner(epoch * len(self.turns) + position + slot)
                (example,) = self.examples(partner, 1, Stream.PRESERVE, epoch, turn)
                preserved.append(replace(example, place=slot, share=self.config.preserve_weight / len(turns)))
        return Window(len(turns), self.in_batches(examples) + self.in_batches(preserved))

    def preserved_partner(self, turns_before: int) -> Song:
        lap, place = divmod(turns_before, len(self.preserved))
        order = random_stream(self.config.seed, Stream.PRESERVE_ORDER, lap).permutation(len(self.preserved))
        return self.preserved[order[place]]

    def validation_batches(self) -> Iterator[list[Example]]:
        """This process's share of the held-out songs, with the same noise and times at every validation."""
        times = self.times.for_validation()
        for slot in range(self.process, len(self.held_out), self.processes):
            number = self.held_out[slot]
            examples = self.examples(self.songs[number], len(times), Stream.VALIDATE, 0, number)
            for draw, example in enumerate(examples):
                example.t = times[draw]
                example.place = slot * len(times) + draw
            yield from self.in_batches(examples)

    def loads(self) -> dict[Song, Load]:
        """For each song, the largest batch that it can be in."""
        batch_size = self.songs_a_batch
        songs = [self.song_of(turn) for turn in self.turns]
        alike = Counter(map(self.frames_used, songs))
        counts = {song: min(batch_size, alike[self.frames_used(song)] * self.config.noise_draws) for song in songs}
        counts.update(dict.fromkeys(self.preserved, batch_size))
        return {song: Load(count, self.frames_used(song) * count, song.rows * count) for song, count in counts.items()}

    def heaviest_load(self) -> Load:
        return max(self.loads().values(), key=lambda load: (load.frames, load.rows))

    def most_tokens(self, sizes: ModelConfig) -> int:
        """That any layer sees in one pass. A short song may have more condition rows than tokens."""
        return max(max(load.tokens(sizes), load.rows) for load in self.loads().values())

    def count_shapes(self) -> int:
        """How many graphs it would take to replay every pass of the run."""

        def shapes(songs: Iterable[Song]) -> set[tuple[int, int]]:
            return {(self.frames_used(song), song.rows) for song in songs}

        training = shapes(self.songs[number] for number in self.training)
        if self.config.cfg_ratio:
            training |= {(frames, 1) for frames, _ in training}
        held_out = shapes(self.songs[number] for number in self.held_out)
        return len(training) + len(held_out) + len(shapes(self.preserved))

    def rehearsal_window(self, thorough: bool) -> Window:
        """The heaviest batch. A thorough one adds a second draw, and each other kind of pass that the run has."""
        heaviest = self.heaviest_load()
        song = next(song for song, load in self.loads().items() if load == heaviest)
        first, second = self.examples(song, 2, Stream.VALIDATE, 0, 0)
        window = Window(heaviest.songs, [[first] * heaviest.songs])
        if thorough:
            window.batches.append([replace(second, share=0.5)])
        if thorough and self.config.cfg_ratio:
            window.batches.append([replace(second, condition=None)])
        if thorough and self.preserved:
            longest = max(self.preserved, key=self.frames_used)
            window.batches.append(self.examples(longest, 1, Stream.PRESERVE, 0, 0))
        return window
