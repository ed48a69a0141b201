"""Making it fit: recomputing, offloading, and the plan that chooses. No plan changes a run's result."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .base_model import LAYER_MATRIX, BaseModel
from .checkpoint import layer_number
from .console import InputError, say, size_text, warn
from .data import Dataset, Example, SongLoss, Stream
from .decoder import FRAMES_PER_SECOND, LATENT_CHANNELS, Attend, Decoder, ModelConfig
from .device import (
    CPU,
    DTYPES,
    Result,
    compiling_for_all_lengths,
    free_memory,
    has_own_memory,
    is_compiler_error,
    is_out_of_memory,
    return_freed_pages,
)
from .fast import FEW_KEYS, Graphs, best_attention, first_line, groups_of_one_shape, row_counts, use_fast_kernels
from .injection import Adapter, linear_shapes, parameter_count
from .options import TrainConfig
from .song_files import Song

USABLE_SHARE = 0.8  # of the memory beside the frozen weights; the rest goes to fragmentation and kernels' buffers
GRAPH_BYTES = 16 * 2**20  # what the driver holds for one graph
PREVIEW_BYTES = 640 * 2**20  # the VAE's decoder and its shortest stretch of audio
RECOMPUTING_COST = 0.5  # of a pass's time, when every layer is recomputed
GRAPH_SAVING = 0.65  # of a pass's time; both are from the trial in docs/performance.md
TRIM_EVERY = 2  # recomputed layers on a CPU; each trim costs page faults
Batches = list[list[Example]]


# Offloading


class Offload:
    """Keeps the matrices of the first layers in host memory, and two of those layers on the device.

    Layer i's matrices are lasting views of slot i % 2, so what autograd saved of them is right once it is refilled.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stored: list[Tensor] = []
        self.slots: list[Tensor] = []
        self.in_slot: list[int | None] = [None, None]
        self.pins = device.type == "cuda"
        self.copier = torch.cuda.Stream() if device.type == "cuda" else None
        self.arrived = [torch.cuda.Event(), torch.cuda.Event()] if self.copier else []

    def add(self, layer: nn.Module) -> None:
        """Takes the decoder's next layer, from the host or from the device."""
        number = len(self.stored)
        matrices = [weight for weight in layer.parameters() if weight.ndim == 2 and not weight.requires_grad]
        flat = torch.cat([weight.flatten().cpu() for weight in matrices])
        if number < 2:
            self.slots.append(torch.empty_like(flat, device=self.device))
            if self.copier:
                self.slots[number].record_stream(self.copier)
        self.stored.append(self.pinned(flat))
        views = self.slots[number % 2].split([weight.numel() for weight in matrices])
        for weight, view in zip(matrices, views, strict=True):
            weight.data = view.view(weight.shape)  # through .data, a refill does not trip autograd's version check
        layer.to(self.device)
        return_freed_pages()

    def pinned(self, flat: Tensor) -> Tensor:
        if self.pins:
            try:
                return flat.pin_memory()
            except RuntimeError as error:
                warn(f"host memory cannot be pinned ({first_line(error)}); the offloaded layers are copied more slowly")
                self.pins = False
        return flat

    def fetch(self, number: int) -> None:
        slot = number % 2
        if number not in range(len(self.stored)) or self.in_slot[slot] == number:
            return
        self.in_slot[slot] = number
        if not self.copier:
            self.slots[slot].copy_(self.stored[number])
            return
        self.copier.wait_stream(torch.cuda.current_stream())  # the slot's last user must be done
        with torch.cuda.stream(self.copier):
            self.slots[slot].copy_(self.stored[number], non_blocking=True)
            self.arrived[slot].record()

    def need(self, number: int, upcoming: int) -> None:
        self.fetch(number)
        if self.copier:
            torch.cuda.current_stream().wait_event(self.arrived[number % 2])
        self.fetch(upcoming)

    def run(self, number: int, forward: Callable[..., Tensor], *inputs: object) -> Tensor:
        if number >= len(self.stored):
            return forward(*inputs)
        self.need(number, upcoming=number + 1)
        x = forward(*inputs)
        if x.requires_grad:
            x.register_hook(lambda _: self.need(number, upcoming=number - 1))
        return x


# The plan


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
        song: BatchSize(count, data.frames_used(song) * count, max(row_counts(song, data)) * count)
        for song, count in counts.items()
    }


def heaviest_batch(data: Dataset) -> tuple[Song, BatchSize]:
    return max(largest_batches(data).items(), key=lambda item: (item[1].frames, item[1].rows))


def count_shapes(data: Dataset) -> int:
    """At most so many graphs replay every pass of the run. A batch that is not full has a shape of its own."""
    batches = largest_batches(data)
    total = 0
    for songs in groups_of_one_shape(data):
        batch_sizes = batches[songs[0]].songs if songs[0] in batches else min(data.config.batch_size, 2)
        total += batch_sizes * len({data.padded_rows.get(song) for song in songs})
    return total


@dataclass
class Plan:
    recomputed: int = 0  # the first so many layers are computed again in the backward pass
    offloaded: int = 0  # the first so many layers wait in host memory
    graphs: int = 0  # so many shapes of pass are replayed
    most_recomputed: int = 0  # how far the run may go by itself when memory runs out
    most_offloaded: int = 0


@dataclass(frozen=True)
class Needs:
    """What the parts of a run take on the device, in bytes."""

    layers: int
    weights: int  # the frozen ones that are still to be loaded
    layer_weights: int
    layer_kept: int  # what one layer keeps for the backward pass
    layer_input: int = 0  # what it keeps if it is recomputed
    adapter: int = 0  # with its gradient, the optimizer's state and the average
    shapes: int = 1  # a count: the graphs that it would take to replay every pass
    graph: int = 0  # one graph, with its inputs
    between_passes: int = 0  # validation and previews, which cannot use the graphs' pool

    def frozen(self, plan: Plan) -> int:
        return self.weights - self.layer_weights * max(0, plan.offloaded - 2)

    def working(self, plan: Plan) -> int:
        # Two layers more are for the one being recomputed and for the gradients that flow through it.
        one_pass = (self.layers - plan.recomputed + 2) * self.layer_kept + plan.recomputed * self.layer_input
        replayed = one_pass + plan.graphs * self.graph if plan.graphs else 0
        plain = one_pass if plan.graphs < self.shapes else 0
        return self.adapter + replayed + max(plain, self.between_passes)

    def fits(self, plan: Plan, free: int) -> bool:
        return self.working(plan) <= USABLE_SHARE * (free - self.frozen(plan))

    def relative_time(self, plan: Plan) -> float:
        recomputing = 1 + RECOMPUTING_COST * plan.recomputed / self.layers
        return recomputing * (1 - GRAPH_SAVING * plan.graphs / self.shapes)


def layer_values(sizes: ModelConfig, tokens: int, rows: int, songs: int, device: torch.device) -> int:
    """The values that a frozen layer keeps for the backward pass, a little overestimated."""
    queries = sizes.num_attention_heads * sizes.head_dim
    keys = sizes.num_key_value_heads * sizes.head_dim
    values = tokens * (3 * sizes.hidden_size + 2 * sizes.intermediate_size + 4 * queries + keys) + rows * 3 * keys
    in_blocks = tokens + sizes.sliding_window * songs
    values += in_blocks * (2 * queries + keys * (2 if songs == 1 else 4))
    # Fused attention keeps only its mask. A CPU also keeps the weights over few keys, and MPS all of them, in fp32.
    kept_keys = sizes.sliding_window
    if device.type == "cpu":
        kept_keys = 3 * sizes.sliding_window + min(rows, FEW_KEYS)
    elif device.type == "mps":
        kept_keys = tokens + 3 * sizes.sliding_window + 2 * rows
    return values + in_blocks * sizes.num_attention_heads * kept_keys


def adapter_values(name: str, shape: tuple[int, ...], tokens: int, rows: int, config: TrainConfig) -> int:
    """The values that one adapted layer keeps for the backward pass, beside its factors."""
    outputs, inputs = shape
    shares_input = name.endswith(("k_proj", "v_proj", "up_proj"))  # with q_proj or gate_proj
    width = 0 if shares_input else inputs
    if config.adapter_type != "lokr":
        width += config.rank
    if config.adapter_type == "dora" or (config.adapter_type == "lokr" and config.lokr_weight_decompose):
        width += outputs
    reads_condition = name.endswith(("cross_attn.k_proj", "cross_attn.v_proj"))
    return width * (rows if reads_condition else tokens)


def optimizer_bytes(parameters: int, config: TrainConfig) -> int:
    return parameters * (2 if config.optimizer_type == "adamw8bit" else 8)


def inference_needs(decoder: Decoder, batch: BatchSize, device: torch.device, dtype: torch.dtype, int8: bool) -> Needs:
    matrix_bytes = 0
    other_bytes = 0
    for name, weight in decoder.named_parameters():
        if weight.is_meta and LAYER_MATRIX.fullmatch(name):
            matrix_bytes += weight.numel() * (1 if int8 else dtype.itemsize)
        elif weight.is_meta:
            other_bytes += weight.numel() * dtype.itemsize
    layers = len(decoder.layers)
    tokens = batch.tokens(decoder.config)
    kept = layer_values(decoder.config, tokens, batch.rows, batch.songs, device) * dtype.itemsize
    if dtype == torch.float16:  # the stream's three norms keep fp32
        kept += 3 * tokens * decoder.config.hidden_size * 2
    return Needs(layers, matrix_bytes + other_bytes, matrix_bytes // layers, kept)


def training_needs(
    decoder: Decoder, targets: list[str], batch: BatchSize, shapes: int, config: TrainConfig, device: torch.device
) -> Needs:
    dtype = DTYPES[config.precision]
    needs = inference_needs(decoder, batch, device, dtype, config.quantize == "int8")
    tokens = batch.tokens(decoder.config)
    shape_of_layer = linear_shapes(decoder)
    count = functools.cache(lambda outputs, inputs: parameter_count(outputs, inputs, config))
    parameters = sum(count(*shape_of_layer[name]) for name in targets)
    kept_values = sum(adapter_values(name, shape_of_layer[name], tokens, batch.rows, config) for name in targets)
    adapted_layers = len(set(map(layer_number, targets)))
    layer_kept = needs.layer_kept + (kept_values + parameters) * dtype.itemsize // adapted_layers
    stream_bytes = 2 if dtype == torch.bfloat16 else 4
    copies = 3 if config.ema_decay else 2
    batch_values = batch.frames * 4 * LATENT_CHANNELS + batch.rows * decoder.config.condition_width
    return dataclasses.replace(
        needs,
        layer_kept=layer_kept,
        layer_input=tokens * decoder.config.hidden_size * stream_bytes,
        adapter=parameters * 4 * copies + optimizer_bytes(parameters, config),
        shapes=shapes,
        graph=GRAPH_BYTES + batch_values * 4,
        between_passes=max(PREVIEW_BYTES if config.sample_every else 0, layer_kept if config.val_split else 0),
    )


def choose_plan(needs: Needs, free: int, checkpointing: bool | None, offloaded: int | None, graphs: bool) -> Plan:
    """The fastest plan that fits, or else the leanest. None leaves a choice to the plan."""
    least_recomputed = needs.layers if checkpointing else 0
    most_recomputed = 0 if checkpointing is False else needs.layers
    least_offloaded = min(offloaded or 0, needs.layers)
    most_offloaded = needs.layers if offloaded is None and most_recomputed else least_offloaded
    first = Plan(least_recomputed, least_offloaded, 0, most_recomputed, most_offloaded)

    recomputing = [dataclasses.replace(first, recomputed=n) for n in range(least_recomputed, most_recomputed + 1)]
    offloading = [dataclasses.replace(recomputing[-1], offloaded=n) for n in range(least_offloaded, most_offloaded + 1)]
    plain = next((plan for plan in recomputing + offloading if needs.fits(plan, free)), offloading[-1])
    if not graphs or plain.offloaded:
        return plain
    # Recomputing more layers makes room for more graphs.
    counts = range(needs.shapes + 1)
    with_graphs = (dataclasses.replace(plan, graphs=count) for plan in recomputing for count in counts)
    return min((plan for plan in with_graphs if needs.fits(plan, free)), key=needs.relative_time, default=plain)


def check_host_memory(needs: Needs, plan: Plan, device: torch.device) -> None:
    needed = needs.layer_weights * plan.offloaded
    free = free_memory(CPU)
    if plan.offloaded and needed > free:
        raise InputError(
            f"{plan.offloaded} layers that are kept off {device} need {size_text(needed)} of host memory, and "
            f"{size_text(free)} is free; close other programs, or try --quantize int8 or fewer --offload-layers"
        )


def plan_training(
    decoder: nn.Module, targets: list[str], data: Dataset, config: TrainConfig, device: torch.device, graphs: bool
) -> Plan:
    """decoder: still empty, unless it is lent. graphs: whether they apply."""
    if not isinstance(decoder, Decoder):
        return Plan()
    free = free_memory(device)
    offloaded = config.offload_layers
    if offloaded is None and not (has_own_memory(device) and decoder.norm_out.weight.is_meta):
        offloaded = 0
    _, batch = heaviest_batch(data)
    needs = training_needs(decoder, targets, batch, count_shapes(data), config, device)
    plan = choose_plan(needs, free, config.gradient_checkpointing, offloaded, graphs)

    needed = needs.frozen(plan) + needs.working(plan)
    seconds = batch.frames / FRAMES_PER_SECOND
    estimate = f"the run needs about {size_text(needed)} of the {size_text(free)} free, for {seconds:.0f} s of audio"
    if device.type == "cpu" and needed > free:  # here a trial would not fail, but get the process killed
        raise InputError(f"the longest song does not fit in memory: {estimate}; {remedies(config, device)}")
    check_host_memory(needs, plan, device)
    offloading = f" and offloading {plan.offloaded}" if plan.offloaded else ""
    say(f"Memory: checkpointing {plan.recomputed} of {needs.layers} layers{offloading}; {estimate}")
    if graphs and plan.graphs < needs.shapes:
        say(f"That leaves room for CUDA graphs of {plan.graphs} of the {needs.shapes} shapes of pass")
    return plan


# Following it


class Runner:
    """Runs the decoder's layers and passes by the plan, and tightens the plan when memory runs out."""

    def __init__(self, model: BaseModel, plan: Plan, is_all_ours: bool = True) -> None:
        self.layers = model.decoder.layers if isinstance(model.decoder, Decoder) else nn.ModuleList()
        self.device = model.device
        self.is_all_ours = is_all_ours
        self.plan = plan
        self.offload = Offload(model.device)
        self.graphs = Graphs()
        self.kernels = "the decoder's own kernels"

    def offload_as_planned(self) -> None:
        for layer in list(self.layers)[len(self.offload.stored) : self.plan.offloaded]:
            self.offload.add(layer)

    def recomputing(self, number: int, forward: Callable[..., Tensor], *inputs: object) -> Tensor:
        if number >= self.plan.recomputed or not torch.is_grad_enabled():
            return forward(*inputs)

        def frugal_forward(*inputs: object) -> Tensor:
            if self.device.type == "cpu" and number % TRIM_EVERY == 0:
                return_freed_pages()
            return forward(*inputs)

        # No layer of ours draws random numbers, and a capture would refuse to save their state.
        return checkpoint(frugal_forward, *inputs, use_reentrant=False, preserve_rng_state=not self.is_all_ours)

    def retry_if_out_of_memory(self, compute: Callable[[], Result]) -> Result:
        """If the estimate was too low, or another program took the memory, computes again with a leaner plan."""
        while True:
            try:
                return compute()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self.tighten()):
                    raise
            gc.collect()
            torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what torch has cached
            self.offload_as_planned()

    def tighten(self) -> bool:
        """Returns False when there is nothing left to give up."""
        plan = self.plan
        if self.graphs.most:
            self.graphs.stop("out of memory")
        elif plan.recomputed < plan.most_recomputed:
            plan.recomputed = math.ceil((plan.recomputed + plan.most_recomputed) / 2)
            warn(f"out of memory; going on with {plan.recomputed} layers checkpointed")
        elif plan.offloaded < plan.most_offloaded:
            plan.offloaded = math.ceil((plan.offloaded + plan.most_offloaded) / 2)
            warn(f"out of memory; going on with {plan.offloaded} layers offloaded")
        else:
            return False
        return True


@contextlib.contextmanager
def transformed(model: BaseModel, runner: Runner, fast_kernels: bool = True, compile: bool = False) -> Iterator[None]:
    """Applies every fast and lean path to the plain decoder, in this order, from the inside out."""
    with contextlib.ExitStack() as undo:
        undo.callback(runner.graphs.by_shape.clear)
        if isinstance(model.decoder, Decoder):
            for module in model.decoder.modules():
                undo.callback(setattr, module, "__class__", type(module))
            attention = Attend
            if fast_kernels:
                head_dim = model.decoder.config.head_dim
                attention, runner.kernels = undo.enter_context(best_attention(model.device, model.dtype, head_dim))
            use_fast_kernels(model.decoder, attention)
        if compile:
            undo.enter_context(compiling_for_all_lengths())
            runner.kernels += ", compiled layers"
        for number, layer in enumerate(runner.layers):
            if "forward" in vars(layer):  # the host has set one
                undo.callback(setattr, layer, "forward", layer.forward)
            else:
                undo.callback(delattr, layer, "forward")
            forward = torch.compile(layer.forward, dynamic=True) if compile else layer.forward
            forward = functools.partial(runner.recomputing, number, forward)
            # Offloading goes outside the checkpoint, so that recomputing fetches nothing.
            layer.forward = functools.partial(runner.offload.run, number, forward)
        runner.offload_as_planned()
        yield


def rehearse(
    runner: Runner,
    data: Dataset,
    adapter: Adapter,
    optimizer: torch.optim.Optimizer,
    train_on: Callable[[Batches], list[SongLoss]],
    validate_on: Callable[[Batches], list[SongLoss]],
) -> None:
    """Tries the heaviest batch, so that a song that cannot fit fails now and not an hour in. Then starts the graphs."""
    config = data.config
    song, batch = heaviest_batch(data)
    first, second = data.examples(song, 2, Stream.VALIDATE, 0, 0, config.hint_ratio)

    def results_of_each_kind_of_pass() -> list[Tensor]:
        # The second batch differs in all its values, which shows whether a replay reads them.
        other = dataclasses.replace(second, share=0.5, condition=None if config.cfg_ratio else second.condition)
        batches = [[first] * batch.songs, [other] * batch.songs]
        if data.preserved:
            batches.append(data.examples(max(data.preserved, key=data.frames_used), 1, Stream.PRESERVE, 0, 0, 0))
        losses = train_on(batches) + validate_on(list(itertools.islice(data.validation_batches(), 2)))
        return [torch.tensor([one.loss for one in losses]), adapter.gradient.to("cpu", copy=True)]

    with errors_explained(config, runner.device, InputError, f"on the longest song, {song.name}"):
        # The optimizer makes its state at the first update, so a stand-in takes that memory until then.
        future_bytes = 0 if optimizer.state else optimizer_bytes(adapter.gradient.numel(), config)
        stand_in = torch.empty(future_bytes, dtype=torch.uint8, device=runner.device)
        # A CPU takes minutes over a pass, so it skips the trial if the first update holds the longest song anyway.
        is_skipped = runner.device.type == "cpu" and data.windows_an_epoch == 1 and not config.compile
        if not is_skipped:
            runner.retry_if_out_of_memory(lambda: train_on([[first] * batch.songs]))
        if runner.plan.graphs and not runner.plan.offloaded:
            runner.graphs.start(runner.plan.graphs, results_of_each_kind_of_pass)
        del stand_in
    say(f"Speed: {runner.kernels}, {'with' if runner.graphs.most else 'without'} CUDA graphs")


def remedies(config: TrainConfig, device: torch.device) -> str:
    helpful = {
        "--gradient-checkpointing": config.gradient_checkpointing is False,
        "more --offload-layers": config.offload_layers is not None and has_own_memory(device),
        "--batch-size 1 (with more --gradient-accumulation)": config.batch_size > 1,
        "--precision bf16": config.precision == "fp32",
        "--quantize int8": config.quantize == "none",
        f"--chunk-duration {(config.chunk_duration or 120) / 2:g}": True,
        "--optimizer-type adamw8bit (in a new run)": config.optimizer_type == "adamw" and device.type != "mps",
        "a lower --rank (in a new run)": config.adapter_type != "lokr",
    }
    return "close other programs, or try " + ", ".join(flag for flag, helps in helpful.items() if helps)


@contextlib.contextmanager
def errors_explained(config: TrainConfig, device: torch.device, kind: type[Exception], doing: str) -> Iterator[None]:
    """Turns a lack of memory, or a failure of the compiler, into an error of this kind with its remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise kind(f"out of memory {doing}; {remedies(config, device)}") from error
        if config.compile and is_compiler_error(error):
            raise kind(f"--compile failed here ({str(error).strip()[:300]}); leave it out") from error
        raise
