"""How many layers to recompute so that the longest song fits. No plan changes the result of a run."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from .checkpoint import layer_number
from .console import InputError, say, size_text, warn
from .decoder import FRAMES_PER_SECOND, Decoder
from .device import free_memory, is_out_of_memory, keep_freed_pages, return_freed_pages
from .injection import Adapter
from .lean_ops import FEW_KEYS
from .model import Model
from .options import TrainConfig

USABLE_SHARE = 0.8  # the rest is lost to fragmentation and to kernels' own buffers
TRIM_EVERY = 2  # recomputed layers; each trim costs page faults
Result = TypeVar("Result")


def remedies(config: TrainConfig) -> str:
    helpful = {
        "--gradient-checkpointing": config.gradient_checkpointing is False,
        "--batch-size 1 (with more --gradient-accumulation)": config.batch_size > 1,
        "--precision bf16": config.precision == "fp32",
        "--quantize int8": config.quantize == "none",
        f"--chunk-duration {(config.chunk_duration or 120) / 2:g}": True,
        "--optimizer-type adamw8bit (in a new run)": config.optimizer_type == "adamw",
        "a lower --rank (in a new run)": config.adapter_type == "lora",
    }
    return "close other programs, or try " + ", ".join(flag for flag, helps in helpful.items() if helps)


def layer_bytes(
    decoder: Decoder, adapter: Adapter, config: TrainConfig, tokens: int, rows: int, value_bytes: int
) -> int:
    """What one layer keeps for the backward pass, a little overestimated. A test holds it to the real figure."""
    sizes = decoder.config
    queries, keys = sizes.num_attention_heads * sizes.head_dim, sizes.num_key_value_heads * sizes.head_dim
    padded_tokens = tokens + sizes.sliding_window * min(config.batch_size, 1 + tokens // sizes.sliding_window)
    values = tokens * (3 * sizes.hidden_size + 2 * sizes.intermediate_size + 4 * queries + keys) + rows * 3 * keys
    values += padded_tokens * (2 * queries + keys * (2 if config.batch_size == 1 else 4))
    # Fused attention keeps only the band. A CPU also keeps the weights over few keys, and MPS all of them, in fp32.
    seen = {"cpu": 3 * sizes.sliding_window + min(rows, FEW_KEYS), "mps": tokens + 3 * sizes.sliding_window + 2 * rows}
    values += (
        padded_tokens * sizes.num_attention_heads * seen.get(decoder.norm_out.weight.device.type, sizes.sliding_window)
    )
    adapted = 0
    for name, layer in adapter.layers.items():
        count = rows if name.endswith(("cross_attn.k_proj", "cross_attn.v_proj")) else tokens
        outputs, inputs = layer.weight.shape
        shared = name.endswith(("k_proj", "v_proj", "up_proj"))  # these have the input of q_proj or gate_proj
        adapted += 0 if shared else count * inputs * value_bytes
        adapted += sum(factor.numel() for factor in layer.factors().values()) * value_bytes
        if config.adapter_type == "lora":
            adapted += count * (config.rank * value_bytes + (inputs if config.dropout else 0))
        elif config.lokr_weight_decompose:
            adapted += count * outputs * value_bytes
    return values * value_bytes + adapted // len(set(map(layer_number, adapter.layers)))


def call_frugally(call: Callable[..., Tensor], chosen: nn.ModuleList, layer: nn.Module, *inputs: object) -> Tensor:
    if layer in chosen:
        return_freed_pages()
    return call(layer, *inputs)


def plan_memory(
    model: Model, adapter: Adapter, config: TrainConfig, frames: int, rows: int, reserved_bytes: int
) -> None:
    """frames, rows: of the heaviest batch. reserved_bytes: optimizer state that does not exist yet."""
    decoder = model.decoder
    if not isinstance(decoder, Decoder):
        return
    layers, tokens = len(decoder.layers), -(-frames // decoder.config.patch_size)
    kept = layer_bytes(decoder, adapter, config, tokens, rows, model.dtype.itemsize)
    recomputed = tokens * decoder.config.hidden_size * model.dtype.itemsize
    # Two layers more are for the one being recomputed and for the gradients that flow through it.
    needs = [reserved_bytes + (layers - count + 2) * kept + count * recomputed for count in range(layers + 1)]
    free = free_memory(model.device)
    if model.device.type == "cpu":
        free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    count = next((count for count, need in enumerate(needs) if need <= free * USABLE_SHARE), layers)
    if config.gradient_checkpointing is not None:
        count = layers if config.gradient_checkpointing else 0
    seconds = frames / FRAMES_PER_SECOND
    estimate = f"{seconds:.0f} s of audio need about {size_text(needs[count])} of the {size_text(free)} free"
    if model.device.type == "cpu" and needs[count] > free:  # here a trial would not fail but get the process killed
        raise InputError(f"the longest song does not fit in memory: {estimate}; {remedies(config)}")
    decoder.checkpointed_layers = count
    if model.device.type == "cpu":
        keep_freed_pages()
        decoder.call_layer = partial(call_frugally, decoder.call_layer, decoder.layers[:count:TRIM_EVERY])
    say(f"Memory: checkpointing {count} of {layers} layers; {estimate}")


def within_memory(model: Model, config: TrainConfig, compute: Callable[[], Result]) -> Result:
    """If the estimate was too low, or another program took the memory, computes again with more checkpointing."""
    while True:
        try:
            return compute()
        except (RuntimeError, MemoryError) as error:
            decoder = model.decoder
            if not (is_out_of_memory(error) and isinstance(decoder, Decoder) and config.gradient_checkpointing is None):
                raise
            if decoder.checkpointed_layers == len(decoder.layers):
                raise
            decoder.checkpointed_layers = (decoder.checkpointed_layers + len(decoder.layers) + 1) // 2
            warn(f"out of memory; going on with {decoder.checkpointed_layers} layers checkpointed")
        gc.collect()


@contextlib.contextmanager
def explained(config: TrainConfig, kind: type[Exception], doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise kind(f"out of memory {doing}; {remedies(config)}") from error
        if config.compile and isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise kind(f"--compile failed here ({str(error).strip()[:300]}); leave it out") from error
        raise
