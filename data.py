"""Checked songs -> windows of batches. Every draw follows from the seed and the position, so none needs saving."""

import enum
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .decoder import FRAMES_PER_SECOND
from .messages import InputError, RunError
from .options import TrainConfig
from .songs import Song, SongTensors, live_tensors, load_pickle

Item = TypeVar("Item")


class Stream(enum.IntEnum):
    """Separate random streams, so that turning one feature on leaves the others' draws as they were."""

    ORDER = 1
    SPLIT = 2
    TRAIN = 3
    VALIDATE = 4
    PRESERVE = 5
    PRESERVE_ORDER = 6


@dataclass
class Example:
    """One draw for one song, on the CPU."""

    slot: int  # the song's place in its window
    draw: int
    clean: Tensor  # [T, 64]
    context: Tensor  # [T, 128]
    condition: Tensor | None  # [rows, width], or None where it was dropped
    noise: Tensor  # [T, 64]
    t: float
    dropout_seed: int


@dataclass
class Window:
    """The songs of one update. The batches hold only this process's share of them."""

    songs: list[Song]
    batches: list[list[Example]]
    preserved: list[list[Example]]


def reread(song: Song) -> SongTensors:
    try:
        tensors = live_tensors(load_pickle(song.path))
    except InputError as error:
        raise RunError(f"{song.path} was good at the start, but now {error}") from error
    if tensors.checksum() != song.checksum:
        raise RunError(f"{song.path} changed during the run; put the old file back to resume")
    return tensors


def batches_of(examples: list[Example], size: int) -> list[list[Example]]:
    """Only songs of equal length share a batch, so no frame is ever padded."""
    by_length = defaultdict(list)
    for example in examples:
        by_length[len(example.clean)].append(example)
    return [alike[start : start + size] for alike in by_length.values() for start in range(0, len(alike), size)]


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Reads one item ahead in a thread. Loader processes would restart each epoch on Windows."""
    with ThreadPoolExecutor(1, "prefetch") as reader:
        upcoming = reader.submit(next, items)
        while True:
            ready = upcoming.result()
            upcoming = reader.submit(next, items)
            yield ready


class Dataset:
    def __init__(
        self,
        songs: list[Song],
        preserved: list[Song],
        config: TrainConfig,
        draw_time: Callable[[np.random.Generator], float],
        process: int = 0,
        processes: int = 1,
    ) -> None:
        self.songs, self.preserved, self.config, self.draw_time = songs, preserved, config, draw_time
        self.process, self.processes = process, processes
        self.window_size = config.batch_size * config.gradient_accumulation * processes
        held = max(1, round(len(songs) * config.val_split)) if config.val_split else 0
        if held >= len(songs):
            raise InputError(
                f"--val-split {config.val_split} leaves none of the {len(songs)} songs to train on; lower it"
            )
        shuffled = self.random(Stream.SPLIT).permutation(len(songs)).tolist()
        self.held_out: list[int] = sorted(shuffled[:held])
        self.training: list[int] = sorted(shuffled[held:])

    def random(self, stream: Stream, epoch: int = 0, song: int = 0, draw: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, stream, epoch, song, draw])

    def frames_used(self, song: Song) -> int:
        seconds = self.config.chunk_duration
        return min(song.frames, round(seconds * FRAMES_PER_SECOND)) if seconds else song.frames

    def examples(self, song: Song, slot: int, draws: int, stream: Stream, epoch: int, number: int) -> list[Example]:
        latents, context, condition = reread(song)
        frames = self.frames_used(song)
        start = int(self.random(stream, epoch, number).integers(song.frames - frames + 1))
        latents, context = latents[start : start + frames], context[start : start + frames]
        examples = []
        for draw in range(draws):
            rng = self.random(stream, epoch, number, draw + 1)
            noise = torch.from_numpy(rng.standard_normal(tuple(latents.shape), dtype=np.float32))
            dropped = rng.random() < (self.config.cfg_ratio or 0) and stream is Stream.TRAIN
            t, seed = self.draw_time(rng), int(rng.integers(2**62))
            examples.append(Example(slot, draw, latents, context, None if dropped else condition, noise, t, seed))
        return examples

    def window(self, epoch: int, position: int) -> Window:
        order = self.random(Stream.ORDER, epoch).permutation(self.training)
        numbers = order[position : position + self.window_size].tolist()
        examples, preserved = [], []
        for slot in range(self.process, len(numbers), self.processes):
            number = numbers[slot]
            examples += self.examples(self.songs[number], slot, self.config.noise_draws, Stream.TRAIN, epoch, number)
            if self.preserved:
                lap, place = divmod(epoch * len(order) + position + slot, len(self.preserved))
                partner = self.preserved[
                    self.random(Stream.PRESERVE_ORDER, lap).permutation(len(self.preserved))[place]
                ]
                preserved += self.examples(partner, slot, 1, Stream.PRESERVE, epoch, number)
        size = self.config.batch_size
        return Window(
            [self.songs[number] for number in numbers], batches_of(examples, size), batches_of(preserved, size)
        )

    def windows(self, first_epoch: int, position: int) -> Iterator[Window]:
        """Without end. The last window of each epoch holds whatever songs remain."""
        for epoch in itertools.count(first_epoch):
            for start in range(position if epoch == first_epoch else 0, len(self.training), self.window_size):
                yield self.window(epoch, start)

    def validation_batches(self, times: list[float]) -> Iterator[list[Example]]:
        for slot in range(self.process, len(self.held_out), self.processes):
            number = self.held_out[slot]
            examples = self.examples(self.songs[number], slot, len(times), Stream.VALIDATE, 0, number)
            for example, t in zip(examples, times, strict=True):
                example.t = t
            yield from batches_of(examples, self.config.batch_size)

    def heaviest_batch(self) -> tuple[Song, int]:
        """The song that makes the largest batch, and how many of its length can meet in one."""
        songs = [self.songs[number] for number in self.training]
        alike = Counter(map(self.frames_used, songs))
        size = self.config.batch_size
        batches = [(song, min(size, alike[self.frames_used(song)] * self.config.noise_draws)) for song in songs]
        batches += [(song, size) for song in self.preserved]
        return max(batches, key=lambda batch: (self.frames_used(batch[0]) * batch[1], batch[0].rows))
