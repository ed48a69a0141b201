"""Songs of equal length in one pass, conditions padded so that passes share graphs, and reading ahead."""

import contextlib
import contextvars
import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Batch, Dataset, Example, Song, Stream
from ..decoder import Conditions, ModelConfig
from ..settings import ResolvedConfig
from .padding import PaddedConditions

PaddedRows = dict[tuple[Stream, Song], int]  # the size to which a song's condition is padded in each kind of pass


def prefetched(items: Iterator[list[Example]]) -> Generator[list[Example], None, None]:
    """Reads one item ahead in a thread. Loader processes would restart each epoch on Windows."""
    context = contextvars.copy_context()  # a new thread would not know that this process trains alone
    with ThreadPoolExecutor(1, "prefetch") as reader:
        upcoming = reader.submit(context.run, next, items)
        while True:
            ready = upcoming.result()
            upcoming = reader.submit(context.run, next, items)
            yield ready


def in_batches(examples: list[Example], batch_size: int) -> list[list[Example]]:
    """Only songs of equal length share a batch, so no frame is ever padded."""
    alike = defaultdict(list)
    for example in examples:
        alike[example.stream, len(example.clean)].append(example)
    return [group[start : start + batch_size] for group in alike.values() for start in range(0, len(group), batch_size)]


def stacked(examples: list[Example], null_condition: Tensor | None, device: torch.device, padded: PaddedRows) -> Batch:
    def sent(tensor: Any) -> Tensor:
        if device.type != "cuda":
            return tensor.to(device)
        # From pinned memory the copy does not wait for earlier passes. Offloaded layers may have used all there is.
        with contextlib.suppress(RuntimeError):
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=True)

    rows = [sent(null_condition if one.condition is None else one.condition) for one in examples]
    conditions: Conditions = rows[0][None] if len(rows) == 1 else rows
    if padded_rows := max(padded.get((one.stream, one.song), 0) for one in examples):
        lengths = [len(one) for one in rows]
        end_to_end = F.pad(torch.cat(rows), (0, 0, 0, padded_rows * len(rows) - sum(lengths)))
        conditions = PaddedConditions(end_to_end, sent(torch.tensor(lengths)))
    return Batch(
        clean=sent(torch.stack([one.clean for one in examples])),
        context=sent(torch.stack([one.context for one in examples])),
        noise=sent(torch.stack([one.noise for one in examples])),
        t=sent(torch.tensor([one.t for one in examples])),
        loss_weight=sent(torch.tensor([one.loss_weight for one in examples])),
        conditions=conditions,
        is_preserved=examples[0].stream is Stream.PRESERVE,
    )


def tensors_of(batch: Batch) -> list[Tensor]:
    conditions = [batch.conditions] if isinstance(batch.conditions, Tensor) else batch.conditions
    return [batch.clean, batch.context, batch.noise, batch.t, batch.loss_weight, *conditions]


# The shapes that a run's passes can have


def row_counts(song: Song, stream: Stream, config: ResolvedConfig) -> set[int]:
    """The sizes that the song's condition can have in this kind of pass."""
    counts = {song.rows}
    if song.has_hints and (config.hint_ratio or stream is Stream.VALIDATE):
        counts.add(song.hinted_rows)
    if config.cfg_ratio and stream is Stream.TRAIN:
        counts.add(1)
    return counts


def groups_of_one_shape(data: Dataset, config: ResolvedConfig) -> list[tuple[Stream, list[Song]]]:
    """The songs whose passes are of the same kind and length, and so differ at most in their conditions."""
    validated = data.validated if config.val_every else []
    groups = defaultdict(list)
    for stream, songs in (
        (Stream.TRAIN, list(data.repeats)),
        (Stream.VALIDATE, validated),
        (Stream.PRESERVE, data.preserved),
    ):
        for song in songs:
            groups[stream, data.frames_used(song)].append(song)
    return [(stream, songs) for (stream, _), songs in groups.items()]


def safe_for_cudnn(rows: int) -> int:
    """Under a mask, 64 keys beyond a multiple of 128 can give NaN gradients on Hopper (pytorch issue 196678)."""
    return rows + 16 if rows % 128 == 64 else rows


def padded_sizes(data: Dataset, config: ResolvedConfig) -> PaddedRows:
    """Where such passes do differ, their conditions are padded to one of three sizes."""
    padded: PaddedRows = {}
    for stream, songs in groups_of_one_shape(data, config):
        counts = {song: row_counts(song, stream, config) for song in songs}
        all_counts = set().union(*counts.values())
        largest = 64 * math.ceil(max(all_counts) / 64)  # so that a quarter is still a multiple of 16, as kernels like
        sizes = [safe_for_cudnn(size) for size in (largest // 4, largest // 2, largest)]
        if len(all_counts) > 1:
            padded |= {(stream, song): min(size for size in sizes if size >= max(counts[song])) for song in songs}
    return padded


class BatchSize(NamedTuple):
    songs: int
    frames: int  # of all its songs
    rows: int

    def tokens(self, sizes: ModelConfig) -> int:
        return self.songs * math.ceil(self.frames / self.songs / sizes.patch_size)


def largest_batches(data: Dataset) -> dict[Song, BatchSize]:
    """For each song that is trained on or preserved, the largest batch that it can be in."""
    batch_size = data.config.batch_size
    draws_of_length: Counter[int] = Counter()
    for song, repeats in data.repeats.items():
        draws_of_length[data.frames_used(song)] += repeats * data.config.noise_draws
    counts = {song: min(batch_size, draws_of_length[data.frames_used(song)]) for song in data.repeats}
    counts |= dict.fromkeys(data.preserved, min(batch_size, draws_of_length.total()))
    return {
        song: BatchSize(count, data.frames_used(song) * count, max(row_counts(song, Stream.TRAIN, data.config)) * count)
        for song, count in counts.items()
    }


def heaviest_batch(data: Dataset) -> tuple[Song, BatchSize]:
    return max(largest_batches(data).items(), key=lambda item: (item[1].frames, item[1].rows))


def count_shapes(data: Dataset, config: ResolvedConfig, padded: PaddedRows) -> int:
    """At most so many graphs replay every pass of the run. A batch that is not full has a shape of its own."""
    batches = largest_batches(data)
    total = 0
    for stream, songs in groups_of_one_shape(data, config):
        batch_sizes = min(config.batch_size, 2) if stream is Stream.VALIDATE else batches[songs[0]].songs
        total += batch_sizes * len({padded.get((stream, song)) for song in songs})
    return total
