"""From songs to batches. Every draw follows from the seed and the position, so none needs saving."""

import contextlib
import enum
import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .console import InputError, launch
from .decoder import FRAMES_PER_SECOND, LATENT_CHANNELS, ModelConfig
from .options import TrainConfig, checked_number
from .song_files import MAX_REPEATS, Song, reread, twins_among

# Validating a song is eight forward passes, about the work of four training passes, and gets a tenth of the time.
PASSES_FOR_EACH_HELD_OUT_SONG = 40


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


class BatchSize(NamedTuple):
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
    return config.dataset_repeats * int(checked_number(song.repeat, int, wrong, least=1, most=MAX_REPEATS))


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

    def loads(self) -> dict[Song, BatchSize]:
        """For each song, the largest batch that it can be in."""
        batch_size = self.songs_a_batch
        songs = [self.song_of(turn) for turn in self.turns]
        alike = Counter(map(self.frames_used, songs))
        counts = {song: min(batch_size, alike[self.frames_used(song)] * self.config.noise_draws) for song in songs}
        counts.update(dict.fromkeys(self.preserved, batch_size))
        return {
            song: BatchSize(count, self.frames_used(song) * count, song.rows * count) for song, count in counts.items()
        }

    def heaviest_load(self) -> BatchSize:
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
