"""Replaying passes as CUDA graphs."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..acestep_lora import Trainer
from ..data import Batch
from ..runtime import warn
from ..settings import ResolvedConfig
from .batches import tensors_of
from .kernels import ROUNDING, first_line, is_all_ours, relative_distance
from .torch_internals import release_graph_pool


def graphs_apply(config: ResolvedConfig, device: torch.device, decoder: nn.Module, has_own_loss: bool) -> bool:
    obstacles = {
        f"the device is {device}": device.type != "cuda",
        "the decoder has code that is not ours": not is_all_ours(decoder),
        "the loss is the caller's": has_own_loss,
        "the kernels are the plain ones": not config.fast_kernels,
        "layers are offloaded": bool(config.offload_layers),
    }
    present = [obstacle for obstacle, holds in obstacles.items() if holds]
    if present and config.cuda_graphs:
        warn(f"--cuda-graphs does not apply, because {' and '.join(present)}")
    return not present and config.cuda_graphs is not False


def needs_warm_up() -> bool:
    """On ROCm, MIOpen searches for a kernel when it first meets a shape, which it cannot do during a capture."""
    return bool(torch.version.hip)


class Graph(NamedTuple):
    captured: Any
    inputs: Batch
    result: Tensor


class Graphs:
    """Replays each kind of pass as one graph for each shape of batch, instead of launching thousands of kernels.

    A pass must not wait for the device, and must read all that changes from its batch or from lasting tensors.
    The graphs share one pool, so their activations cost what those of the largest do.
    """

    def __init__(self) -> None:
        self.most = 0  # as many as the plan has memory for; further shapes run plainly
        self.by_shape: dict[object, Graph] = {}
        self.warmed_up: set[object] = set()

    def start(self, most: int, rehearse: Callable[[], list[Tensor]]) -> None:
        """Turns the graphs on, if the rehearsal gives the same results with them as without."""
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        try:
            # Libraries set themselves up at their first use on a stream, which they cannot do during a capture.
            gc.collect()
            with self.on_own_stream():
                expected = rehearse()
            self.most = most
            actual = rehearse()
        except RuntimeError as error:
            self.stop(first_line(error))
            return
        for replayed, plain in zip(actual, expected, strict=True):
            # A gradient may overflow either way while the GradScaler is still finding its scale.
            if plain.isfinite().all() and not relative_distance(replayed, plain) < ROUNDING:
                self.stop("a replay differs from the plain pass")
                return

    def stop(self, reason: str) -> None:
        warn(f"going on without CUDA graphs: {reason}")
        self.most = 0
        self.by_shape.clear()

    @contextlib.contextmanager
    def on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what earlier passes left belongs to another stream, and this one could not use it
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.synchronize()

    def capture(self, work: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        """Runs nothing. Returns the graph, and the tensor in which each of its replays ends."""
        graph = torch.cuda.CUDAGraph()
        with self.on_own_stream():
            # thread_local leaves the thread that reads songs free to go on.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                return graph, work()
            finally:
                self.end_capture(graph)

    def end_capture(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            release_graph_pool(self.pool)
            # The random generator also believes that the capture goes on, until another one has ended well.
            with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream):
                torch.zeros(1, device="cuda")
            raise

    def run(self, one_pass: Callable[[Trainer, Batch], Tensor], trainer: Trainer, batch: Batch) -> Tensor:
        """The same as one_pass(trainer, batch)."""
        key = (one_pass, batch.is_preserved, *(tensor.shape for tensor in tensors_of(batch)))
        if needs_warm_up() and key not in self.warmed_up:
            self.warmed_up.add(key)
        elif key not in self.by_shape and len(self.by_shape) < self.most:
            try:
                captured, result = self.capture(lambda: one_pass(trainer, batch))
                self.by_shape[key] = Graph(captured, batch, result)
            except RuntimeError as error:
                # The end of a broken capture raises an error of its own, which hides the first.
                self.stop(f"a capture failed ({first_line(error.__context__ or error)})")
        if key not in self.by_shape:
            return one_pass(trainer, batch)
        graph = self.by_shape[key]
        for slot, tensor in zip(tensors_of(graph.inputs), tensors_of(batch), strict=True):
            slot.copy_(tensor)
        graph.captured.replay()
        return graph.result.clone()  # the next replay of any graph may reuse this memory
