"""The frozen model as the loop sees it: ours from a file, or a module that the caller lends."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .base_model import checksum
from .checkpoint import add_change
from .console import InputError, listing, say, warn
from .data import Example
from .decoder import Decoder, ModelConfig, call_layer
from .device import DTYPES
from .objective import noised
from .options import TrainConfig


@dataclass
class Model:
    decoder: nn.Module
    null_condition: Tensor | None  # [1, condition width], on the CPU
    fingerprint: str
    device: torch.device
    dtype: torch.dtype  # what autocast computes in
    weight_dtype: torch.dtype  # the same, unless a caller lends fp32 weights

    def on_device(self, tensors: list[Tensor]) -> Tensor:
        stacked = pad_sequence(tensors, batch_first=True)
        return (
            stacked.pin_memory().to(self.device, non_blocking=True)
            if self.device.type == "cuda"
            else stacked.to(self.device)
        )

    def predict(self, batch: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
        """The predicted velocity [B, T, 64], the true one and the times [B], all fp32."""
        clean, noise = self.on_device([one.clean for one in batch]), self.on_device([one.noise for one in batch])
        t = self.on_device([torch.tensor([one.t]) for one in batch]).flatten()
        conditions: list[Any] = [self.null_condition if one.condition is None else one.condition for one in batch]
        velocity = self.velocity(noised(clean, noise, t), t, self.on_device([one.context for one in batch]), conditions)
        return velocity, noise - clean, t

    def velocity(self, noisy: Tensor, t: Tensor, context: Tensor, conditions: list[Tensor]) -> Tensor:
        ours = isinstance(self.decoder, Decoder)
        if len(noisy) > 1 and not ours:  # another module may ignore masks, as the official one does
            songs = zip(noisy.split(1), t.split(1), context.split(1), conditions, strict=True)
            return torch.cat([self.velocity(x, time, beside, [rows]) for x, time, beside, rows in songs])
        stored = self.weight_dtype
        # Ours reads the masks on the CPU, where that does not wait for the device.
        ones = torch.ones((), dtype=torch.bool) if ours else torch.ones((), device=self.device, dtype=stored)
        live_rows = pad_sequence([ones.repeat(len(condition)) for condition in conditions], batch_first=True)
        mixed = self.dtype != torch.float32 and self.device.type != "meta"
        with torch.autocast(self.device.type, self.dtype) if mixed else contextlib.nullcontext():
            outputs = self.decoder(
                hidden_states=noisy.to(stored),
                timestep=t.to(stored),
                timestep_r=t.to(stored),
                attention_mask=ones.repeat(noisy.shape[:2]),
                encoder_hidden_states=self.on_device(conditions).to(stored),
                encoder_attention_mask=live_rows,
                context_latents=context.to(stored),
            )
        return outputs[0].float()


def first_weight(decoder: nn.Module) -> Tensor:
    """A linear layer's, since norms are at times kept in a wider dtype."""
    for layer in decoder.modules():
        if isinstance(layer, nn.Linear):
            return layer.weight
    raise InputError("the decoder has no linear layers to adapt; pass the model's `decoder`")


def facts_of(decoder: nn.Module | None) -> ModelConfig:
    """What a lent decoder's config tells of its kind. A size that is unknown is 0."""
    config = getattr(decoder, "config", None)
    get = config.get if isinstance(config, Mapping) else lambda name: getattr(config, name, None)
    told = {name: get(name) for name in ("is_turbo", "timestep_mu", "timestep_sigma", "encoder_hidden_size")}
    width = getattr(getattr(decoder, "condition_embedder", None), "in_features", 0)
    return ModelConfig(width, 0, 0, 0, 0, **{name: value for name, value in told.items() if value is not None})


def check_lent(decoder: nn.Module, config: TrainConfig) -> TrainConfig:
    """The settings, with the device and the precision that the caller's weights already have."""
    unusual = [
        name
        for name, weight in decoder.named_parameters()
        if weight.dtype not in DTYPES.values() or type(weight.data) is not Tensor or weight.is_meta
    ]
    unusual += [name for name, layer in decoder.named_modules() if "quantized" in type(layer).__module__]
    if unusual:
        raise InputError(f"the decoder is quantised or not loaded ({listing(unusual, 3)}); load it with INT8 off")
    hooks = [hook for layer in decoder.modules() for hook in layer._forward_hooks.values()]
    if any(getattr(hook, "func", None) is add_change for hook in hooks):
        raise InputError("the decoder has been through load_adapter; load it anew, and use init_from to go on")
    if any(".lora_A" in name or "_lycoris_wrappers" in vars(layer) for name, layer in decoder.named_modules()):
        raise InputError("the decoder already has an adapter; unload it, and use init_from to go on from it")
    if config.quantize != "none" or (config.compile and not isinstance(decoder, Decoder)):
        raise InputError("quantize and compile are for models that the trainer loads; leave them or the decoder out")
    weight = first_weight(decoder)
    stored: Any = next(name for name, dtype in DTYPES.items() if dtype == weight.dtype)
    if config.device not in ("auto", weight.device.type, str(weight.device)):
        raise InputError(f"device is {config.device}, but the decoder is on {weight.device}; move it first")
    if stored != "fp32" and config.precision not in ("auto", stored):
        raise InputError(f"precision is {config.precision}, but the decoder is in {stored}; convert it first")
    device = weight.device.type if weight.device.type == "mps" else str(weight.device)
    return dataclasses.replace(config, device=device, precision=config.precision if stored == "fp32" else stored)


def fingerprint_of(decoder: nn.Module) -> str:
    return f"{sum(checksum(name, weight) for name, weight in decoder.named_parameters()):012x}"


@contextlib.contextmanager
def borrowed(decoder: Any, config: TrainConfig) -> Iterator[None]:
    """Freezes the decoder for training, and afterwards puts back all that was changed."""
    with contextlib.ExitStack() as undo:
        for layer in decoder.modules():
            undo.callback(setattr, layer, "training", layer.training)
            for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                if tensor.is_inference():  # autograd refuses these, so an ordinary copy takes the place for good
                    copy = tensor.detach().clone()
                    setattr(
                        layer,
                        name,
                        nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy,
                    )
        for weight in decoder.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        if isinstance(decoder, Decoder):
            undo.callback(setattr, decoder, "checkpointed_layers", decoder.checkpointed_layers)
            undo.callback(setattr, decoder, "call_layer", call_layer)
            if config.compile:
                decoder.call_layer = torch.compile(call_layer, dynamic=True)
                # Two kinds of layer, each with and without gradients, the adapter, and a one-row condition.
                undo.enter_context(torch._dynamo.config.patch(recompile_limit=128))
                # Or sizes that are equal by chance in the first song are assumed to be equal in all.
                undo.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        elif config.gradient_checkpointing is not False:
            if getattr(decoder, "supports_gradient_checkpointing", hasattr(decoder, "gradient_checkpointing_enable")):
                if not getattr(decoder, "is_gradient_checkpointing", False):
                    undo.callback(getattr(decoder, "gradient_checkpointing_disable", lambda: None))
                # The reentrant kind gives no gradients when the inputs need none.
                takes_options = inspect.signature(decoder.gradient_checkpointing_enable).parameters
                options = {"gradient_checkpointing_kwargs": {"use_reentrant": False}} if takes_options else {}
                decoder.gradient_checkpointing_enable(**options)
                say("Memory: using the decoder's own gradient checkpointing")
            elif config.gradient_checkpointing:
                warn("the decoder has no gradient_checkpointing_enable(), so it runs without checkpointing")
        yield
