"""Making it fit: an estimate of a run's memory, and the plan that follows. No plan changes a run's result."""

import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import nn

from ..data import Dataset
from ..decoder import FRAMES_PER_SECOND, LATENT_CHANNELS, Decoder, ModelConfig
from ..injection import layer_number, linear_shapes, lokr_structure
from ..runtime import CPU, DTYPES, InputError, detail, format_size
from ..settings import ResolvedConfig, shape_of
from .batches import BatchSize, heaviest_batch
from .graphs import needs_warm_up
from .hardware import free_memory, has_own_memory
from .loading import LAYER_MATRIX

USABLE_SHARE = 0.8  # of the memory beside the frozen weights; the rest goes to fragmentation and kernels' buffers
GRAPH_BYTES = 16 * 2**20  # what the driver holds for one graph
PREVIEW_BYTES = 640 * 2**20  # the VAE's decoder and its shortest stretch of audio
RECOMPUTING_COST = 0.5  # of a pass's time, when every layer is recomputed
GRAPH_SAVING = 0.65  # of a pass's time; both are from the trial in docs/performance.md


@dataclass
class Plan:
    recomputed: int = 0  # the first so many layers are computed again in the backward pass
    offloaded: int = 0  # the first so many layers wait in host memory
    graphs: int = 0  # so many shapes of pass are replayed
    most_recomputed: int = 0  # how far the run may go by itself when memory runs out
    most_offloaded: int = 0


@dataclass(frozen=True)
class MemoryEstimate:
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
    warms_up: bool = False  # whether each shape runs plainly once, beside that pool

    def frozen(self, plan: Plan) -> int:
        return self.weights - self.layer_weights * max(0, plan.offloaded - 2)

    def working(self, plan: Plan) -> int:
        # Two layers more are for the one being recomputed and for the gradients that flow through it.
        one_pass = (self.layers - plan.recomputed + 2) * self.layer_kept + plan.recomputed * self.layer_input
        replayed = one_pass + plan.graphs * self.graph if plan.graphs else 0
        plain = one_pass if plan.graphs < self.shapes or self.warms_up else 0
        return self.adapter + replayed + max(plain, self.between_passes)

    def fits(self, plan: Plan, free: int) -> bool:
        return self.working(plan) <= USABLE_SHARE * (free - self.frozen(plan))

    def relative_time(self, plan: Plan) -> float:
        recomputing = 1 + RECOMPUTING_COST * plan.recomputed / self.layers
        return recomputing * (1 - GRAPH_SAVING * plan.graphs / self.shapes)


def small_values(sizes: ModelConfig, tokens: int) -> int:
    """The rotation, and the one fp32 statistic that norms and attention keep for each token and head."""
    statistics = 3 + 4 * sizes.num_attention_heads + sizes.num_key_value_heads
    return tokens * 2 * (sizes.head_dim + statistics)


def layer_values(sizes: ModelConfig, tokens: int, rows: int, songs: int, device: torch.device) -> int:
    """The values that a frozen layer keeps for the backward pass, a little overestimated."""
    queries = sizes.num_attention_heads * sizes.head_dim
    keys = sizes.num_key_value_heads * sizes.head_dim
    values = tokens * (3 * sizes.hidden_size + 2 * sizes.intermediate_size + 4 * queries + keys) + rows * 3 * keys
    in_blocks = tokens + sizes.sliding_window * songs
    values += in_blocks * (2 * queries + keys * (2 if songs == 1 else 4))
    # Fused attention keeps only its mask. MPS keeps all the attention weights, in fp32.
    kept_keys = sizes.sliding_window
    if device.type == "mps":
        kept_keys = tokens + 3 * sizes.sliding_window + 2 * rows
    return values + in_blocks * sizes.num_attention_heads * kept_keys + small_values(sizes, tokens)


def plain_layer_bytes(sizes: ModelConfig, batch: BatchSize, device: torch.device, dtype: torch.dtype) -> int:
    """What a frozen layer keeps without the fast kernels."""
    tokens = batch.tokens(sizes)
    length = tokens // batch.songs
    queries = sizes.num_attention_heads * sizes.head_dim
    keys = sizes.num_key_value_heads * sizes.head_dim
    # Each norm keeps its input in fp32, and MPS keeps the attention weights.
    in_fp32 = tokens * (3 * sizes.hidden_size + 2 * queries + keys) + batch.rows * keys
    if device.type == "mps":
        in_fp32 += tokens * sizes.num_attention_heads * (length + batch.rows)
    # Keys and values are repeated for each query head, and a sliding layer keeps a mask of all pairs of tokens.
    values = tokens * (3 * sizes.intermediate_size + 6 * queries) + batch.rows * 2 * queries + length**2
    return in_fp32 * 4 + (values + small_values(sizes, tokens)) * dtype.itemsize


def parameter_count(outputs: int, inputs: int, config: ResolvedConfig) -> int:
    """For one layer of this size, without the one value a row that weight decomposition adds."""
    if config.adapter_type != "lokr":
        return config.rank * (inputs + outputs)
    with torch.random.fork_rng([]):
        plain_shape = shape_of(config) | {"lokr_weight_decompose": False}
        structure = lokr_structure(nn.Linear(inputs, outputs, device="meta"), plain_shape)
    return sum(factor.numel() for factor in structure.parameters())


def adapter_values(name: str, shape: tuple[int, ...], tokens: int, rows: int, config: ResolvedConfig) -> int:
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


def inference_estimate(
    decoder: Decoder, batch: BatchSize, device: torch.device, dtype: torch.dtype, int8: bool
) -> MemoryEstimate:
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
    if dtype == torch.float16:  # the stream is fp32, and so is what its norms keep: three a layer, and the last
        kept += 4 * tokens * decoder.config.hidden_size * 2
    return MemoryEstimate(layers, matrix_bytes + other_bytes, matrix_bytes // layers, kept)


def training_estimate(
    decoder: Decoder, targets: list[str], batch: BatchSize, shapes: int, config: ResolvedConfig, device: torch.device
) -> MemoryEstimate:
    dtype = DTYPES[config.precision]
    estimate = inference_estimate(decoder, batch, device, dtype, config.quantize == "int8")
    tokens = batch.tokens(decoder.config)
    shape_of_layer = linear_shapes(decoder)
    count = functools.cache(lambda outputs, inputs: parameter_count(outputs, inputs, config))
    parameters = sum(count(*shape_of_layer[name]) for name in targets)
    kept_values = sum(adapter_values(name, shape_of_layer[name], tokens, batch.rows, config) for name in targets)
    adapted_layers = len(set(map(layer_number, targets)))
    frozen_kept = estimate.layer_kept
    if not config.fast_kernels:
        frozen_kept = plain_layer_bytes(decoder.config, batch, device, dtype)
    layer_kept = frozen_kept + (kept_values + parameters) * dtype.itemsize // adapted_layers
    stream_bytes = 2 if dtype == torch.bfloat16 else 4
    copies = 3 if config.ema_decay else 2
    batch_values = batch.frames * 4 * LATENT_CHANNELS + batch.rows * decoder.config.condition_width
    return dataclasses.replace(
        estimate,
        layer_kept=layer_kept,
        layer_input=tokens * decoder.config.hidden_size * stream_bytes,
        adapter=parameters * 4 * copies + parameters * config.optimizer_bytes,
        shapes=shapes,
        graph=GRAPH_BYTES + batch_values * 4,
        between_passes=max(PREVIEW_BYTES if config.sample_every else 0, layer_kept if config.val_every else 0),
        warms_up=needs_warm_up(),
    )


def choose_plan(
    estimate: MemoryEstimate, free: int, checkpointing: bool | None, offloaded: int | None, graphs: bool
) -> Plan:
    """The fastest plan that fits, or else the leanest. None leaves a choice to the plan."""
    least_recomputed = estimate.layers if checkpointing else 0
    most_recomputed = 0 if checkpointing is False else estimate.layers
    least_offloaded = min(offloaded or 0, estimate.layers)
    most_offloaded = estimate.layers if offloaded is None and most_recomputed else least_offloaded
    first = Plan(least_recomputed, least_offloaded, 0, most_recomputed, most_offloaded)

    recomputing = [dataclasses.replace(first, recomputed=n) for n in range(least_recomputed, most_recomputed + 1)]
    offloading = [dataclasses.replace(recomputing[-1], offloaded=n) for n in range(least_offloaded, most_offloaded + 1)]
    plain = next((plan for plan in recomputing + offloading if estimate.fits(plan, free)), offloading[-1])
    if not graphs or plain.offloaded:
        return plain
    # Recomputing more layers makes room for more graphs.
    counts = range(estimate.shapes + 1)
    with_graphs = (dataclasses.replace(plan, graphs=count) for plan in recomputing for count in counts)
    return min((plan for plan in with_graphs if estimate.fits(plan, free)), key=estimate.relative_time, default=plain)


def check_host_memory(estimate: MemoryEstimate, plan: Plan, device: torch.device, has_mlp: bool = False) -> None:
    """has_mlp: whether the run could leave the MLP out of its adapter."""
    smaller_adapter = ", --no-target-mlp (in a new run)" if has_mlp else ""
    needed = estimate.layer_weights * plan.offloaded
    free = free_memory(CPU)
    if plan.offloaded and needed > free:
        raise InputError(
            f"{plan.offloaded} layers that are kept off {device} need {format_size(needed)} of host memory, and "
            f"{format_size(free)} is free; close other programs, or try --quantize int8{smaller_adapter} "
            "or fewer --offload-layers"
        )


def plan_training(
    decoder: nn.Module, targets: list[str], data: Dataset, config: ResolvedConfig, shapes: int, graphs: bool
) -> Plan:
    """decoder: still empty, unless it is the caller's. shapes: of pass. graphs: whether they apply."""
    device = torch.device(config.device)
    if not isinstance(decoder, Decoder):
        return Plan()
    free = free_memory(device)
    offloaded = config.offload_layers
    if offloaded is None and not (has_own_memory(device) and decoder.norm_out.weight.is_meta):
        offloaded = 0
    _, batch = heaviest_batch(data)
    estimate = training_estimate(decoder, targets, batch, shapes, config, device)
    plan = choose_plan(estimate, free, config.gradient_checkpointing, offloaded, graphs)

    needed = estimate.frozen(plan) + estimate.working(plan)
    seconds = batch.frames / FRAMES_PER_SECOND
    summary = f"the run needs about {format_size(needed)} of the {format_size(free)} free, for {seconds:.0f} s of audio"
    if device.type == "cpu" and needed > free:  # here a trial would not fail, but get the process killed
        raise InputError(f"the longest song does not fit in memory: {summary}; {remedies(config, device)}")
    check_host_memory(estimate, plan, device, can_drop_mlp(config))
    offloading = f" and offloading {plan.offloaded}" if plan.offloaded else ""
    detail(f"Memory: checkpointing {plan.recomputed} of {estimate.layers} layers{offloading}; {summary}")
    if graphs and plan.graphs < estimate.shapes:
        detail(f"That leaves room for CUDA graphs of {plan.graphs} of the {estimate.shapes} shapes of pass")
    return plan


def can_drop_mlp(config: ResolvedConfig) -> bool:
    return bool(config.target_mlp) and not config.init_from


def remedies(config: ResolvedConfig, device: torch.device) -> str:
    helpful = {
        "--gradient-checkpointing": config.gradient_checkpointing is False,
        "more --offload-layers": config.offload_layers is not None and has_own_memory(device),
        "--batch-size 1 (with more --gradient-accumulation)": config.batch_size > 1,
        "--precision bf16": config.precision == "fp32",
        "--quantize int8": config.quantize == "none",
        f"--chunk-duration {(config.chunk_duration or 120) / 2:g}": True,
        "--no-target-mlp (in a new run)": can_drop_mlp(config),
        "--optimizer-type adamw8bit (in a new run)": config.optimizer_type != "adamw8bit" and device.type != "mps",
        "a lower --rank (in a new run)": config.adapter_type != "lokr",
    }
    return "close other programs, or try " + ", ".join(flag for flag, helps in helpful.items() if helps)
