"""From songs to batches. Every draw follows from the seed and the position, so none needs saving."""

import contextlib
import enum
import functools
import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .console import InputError, launch
from .decoder import FRAMES_PER_SECOND, LATENT_CHANNELS, ModelConfig
from .options import TrainConfig, checked_number
from .song_files import MAX_REPEATS, Song, reread

MAX_TURNS = 10_000_000  # songs an epoch, with their repeats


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
    seed: int  # of dropout, and of whatever else its pass draws
    padded_rows: int  # the size to which its condition is padded, or 0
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
    conditions: list[Tensor]  # B of [rows, width], or all of them in one, followed by padding
    live_rows: Tensor | None  # [B], if they are padded

    def tensors(self) -> list[Tensor]:
        live_rows = [] if self.live_rows is None else [self.live_rows]
        return [self.clean, self.context, self.noise, self.t, self.share, *self.conditions, *live_rows]


def to_batch(examples: list[Example], null_condition: Tensor | None, device: torch.device) -> Batch:
    def sent(tensor: Any) -> Tensor:
        if device.type != "cuda":
            return tensor.to(device)
        # From pinned memory the copy does not wait for earlier passes. Offloaded layers may have used all there is.
        with contextlib.suppress(RuntimeError):
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=True)

    conditions = [sent(null_condition if one.condition is None else one.condition) for one in examples]
    live_rows = None
    if padded_rows := max(one.padded_rows for one in examples):
        rows = [len(condition) for condition in conditions]
        conditions = [F.pad(torch.cat(conditions), (0, 0, 0, padded_rows * len(rows) - sum(rows)))]
        live_rows = sent(torch.tensor(rows))
    return Batch(
        clean=sent(torch.stack([one.clean for one in examples])),
        context=sent(torch.stack([one.context for one in examples])),
        noise=sent(torch.stack([one.noise for one in examples])),
        t=sent(torch.tensor([one.t for one in examples])),
        share=sent(torch.tensor([one.share for one in examples])),
        conditions=conditions,
        live_rows=live_rows,
    )


@dataclass
class Window:
    """The songs of one update. The batches hold only this process's share of them."""

    song_count: int
    batches: list[list[Example]]


def prefetched(items: Iterator[Window]) -> Generator[Window, None, None]:
    """Reads one item ahead in a thread. Loader processes would restart each epoch on Windows."""
    with ThreadPoolExecutor(1, "prefetch") as reader:
        upcoming = reader.submit(next, items)
        while True:
            ready = upcoming.result()
            upcoming = reader.submit(next, items)
            yield ready


def repeats_of(song: Song, config: TrainConfig) -> int:
    if not (config.song_repeats and song.repeat):
        return config.dataset_repeats
    wrong = f"the repeat stored in {song.path} cannot be {song.repeat!r}"
    return config.dataset_repeats * int(checked_number(song.repeat, int, wrong, least=1, most=MAX_REPEATS))


def songs_an_update(config: TrainConfig) -> int:
    return config.batch_size * config.gradient_accumulation * launch().processes


def own_share(items: list[Any]) -> list[tuple[int, Any]]:
    """Those that fall to this process under torchrun, each with its place among all."""
    return list(enumerate(items))[launch().rank :: launch().processes]


class Dataset:
    """The run's songs, and the examples that they give at each position."""

    def __init__(
        self, training: list[Song], held_out: list[Song], preserved: list[Song], sizes: ModelConfig, config: TrainConfig
    ) -> None:
        self.songs = sorted(training + held_out, key=lambda song: song.name)
        self.held_out = held_out
        self.preserved = preserved
        self.config = config
        assert config.shift is not None
        self.times = Times(config.timestep_mode == "discrete", config.shift, sizes.timestep_mu, sizes.timestep_sigma)
        self.window_size = songs_an_update(config)
        self.padded_rows: dict[Song, int] = {}  # fast.py fills it in where that saves graphs
        self.repeats = {song: repeats_of(song, config) for song in training}
        if sum(self.repeats.values()) > MAX_TURNS:
            raise InputError(f"the repeats make an epoch longer than the limit of {MAX_TURNS:,} songs; lower them")
        # A turn is a song's number, plus len(songs) for each repeat, so that every repeat has draws of its own.
        self.turns = [
            number + repeat * len(self.songs)
            for number, song in enumerate(self.songs)
            for repeat in range(self.repeats.get(song, 0))
        ]
        self.windows_an_epoch = math.ceil(len(self.turns) / self.window_size)

    def shuffled_turns(self, epoch: int) -> list[int]:
        return random_stream(self.config.seed, Stream.ORDER, epoch).permutation(self.turns).tolist()

    def frames_used(self, song: Song) -> int:
        seconds = self.config.chunk_duration
        return min(song.frames, round(seconds * FRAMES_PER_SECOND)) if seconds else song.frames

    def examples(
        self, song: Song, draws: int, stream: Stream, epoch: int, turn: int, hint_ratio: float | None
    ) -> list[Example]:
        seed = self.config.seed
        read = functools.cache(lambda hinted: reread(song, hinted))
        frames = self.frames_used(song)
        start = int(random_stream(seed, stream, epoch, turn).integers(song.frames - frames + 1))
        examples = []
        for draw in range(1, draws + 1):
            wants_hints = random_stream(seed, Stream.HINTS, epoch, turn, draw).random() < (hint_ratio or 0)
            latents, context, condition = read(wants_hints and song.has_hints)
            rng = random_stream(seed, stream, epoch, turn, draw)
            noise = rng.standard_normal((frames, LATENT_CHANNELS), dtype=np.float32)
            is_dropped = rng.random() < (self.config.cfg_ratio or 0) and stream is Stream.TRAIN
            example = Example(
                song=song.name,
                clean=latents[start : start + frames],
                context=context[start : start + frames],
                condition=None if is_dropped else condition,
                noise=torch.from_numpy(noise),
                t=self.times.draw(rng),
                seed=int(rng.integers(2**62)),
                padded_rows=self.padded_rows.get(song, 0),
                is_preserved=stream is Stream.PRESERVE,
            )
            examples.append(example)
        return examples

    def in_batches(self, examples: list[Example]) -> list[list[Example]]:
        """Only songs of equal length share a batch, so no frame is ever padded."""
        by_length = defaultdict(list)
        for example in examples:
            by_length[len(example.clean)].append(example)
        size = self.config.batch_size
        return [alike[start : start + size] for alike in by_length.values() for start in range(0, len(alike), size)]

    def load_window(self, turns: list[int], epoch: int, position: int) -> Window:
        """position: how many of the epoch's turns came before these."""
        draws = self.config.noise_draws
        hint_ratio = self.config.hint_ratio
        examples = []
        preserved = []
        for slot, turn in own_share(turns):
            song = self.songs[turn % len(self.songs)]
            for draw, example in enumerate(self.examples(song, draws, Stream.TRAIN, epoch, turn, hint_ratio)):
                examples.append(replace(example, place=slot * draws + draw, share=1 / (len(turns) * draws)))
            if self.preserved:
                partner = self.preserved_partner(epoch * len(self.turns) + position + slot)
                (example,) = self.examples(partner, 1, Stream.PRESERVE, epoch, turn, hint_ratio)
                preserved.append(replace(example, place=slot, share=self.config.preserve_weight / len(turns)))
        return Window(len(turns), self.in_batches(examples) + self.in_batches(preserved))

    def preserved_partner(self, turns_before: int) -> Song:
        lap, place = divmod(turns_before, len(self.preserved))
        order = random_stream(self.config.seed, Stream.PRESERVE_ORDER, lap).permutation(len(self.preserved))
        return self.preserved[order[place]]

    def validation_batches(self, hinted: bool = False) -> Iterator[list[Example]]:
        """The held-out songs, with the same noise and times at every validation, and with hints or without."""
        times = self.times.for_validation()
        for slot, song in own_share([song for song in self.held_out if song.has_hints or not hinted]):
            examples = self.examples(song, len(times), Stream.VALIDATE, 0, self.songs.index(song), float(hinted))
            for draw, example in enumerate(examples):
                example.t = times[draw]
                example.place = slot * len(times) + draw
            yield from self.in_batches(examples)
