"""LoRA (PEFT) and LoKr (LyCORIS) behind one small type.

The libraries build and initialise the factors, and the forward passes are ours. Both take seconds to import, so
that waits until the input has been checked.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .checkpoint import (
    AdapterWeights,
    Factors,
    kronecker_factors,
    layer_number,
    loader_warnings,
    lokr_structure,
    row_norms,
    weight_in_fp32,
)
from .console import InputError, suggestion, warn
from .lean_ops import KroneckerProduct, MaskedProduct
from .options import ADAPTER_SHAPE, TrainConfig


def shape_of(config: TrainConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ["adapter_type", *ADAPTER_SHAPE[config.adapter_type]]}


def linear_shapes(decoder: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(layer.weight.shape) for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear)}


def choose_targets(decoder: nn.Module, config: TrainConfig) -> list[str]:
    names = list(linear_shapes(decoder))
    wanted = [*config.target_modules, *(["gate_proj", "up_proj", "down_proj"] if config.target_mlp else [])]
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            leaves = sorted({name.rpartition(".")[2] for name in names}) or ["none"]
            raise InputError(
                f"no linear layer is named {target}: there are {', '.join(leaves)}; {suggestion(target, leaves)}"
            )
    other_block = {"self": "cross_attn", "cross": "self_attn", "both": None}[config.attention_type]
    chosen = [name for name in names if f".{name}".endswith(tuple(f".{target}" for target in wanted))]
    chosen = [name for name in chosen if other_block not in name.split(".")]
    if config.layers:
        last = max(layer_number(name) or 0 for name in names)
        spans = [[int(end) for end in span.split("-")] for span in config.layers.replace(" ", "").split(",")]
        if not all(span[0] <= span[-1] <= last for span in spans):
            raise InputError(f"--layers {config.layers} does not fit; give rising ranges within 0-{last}")
        numbers = {number for span in spans for number in range(span[0], span[-1] + 1)}
        chosen = [name for name in chosen if layer_number(name) in numbers]
    if not chosen:
        raise InputError("--target-modules, --attention-type and --layers together leave nothing to adapt; widen one")
    return chosen


def dropout_mask(x: Tensor, rate: float, module_number: int) -> Tensor:
    """1 where a value is kept. It follows from torch's seed and not its state, which checkpointing on MPS loses."""
    if torch.compiler.is_compiling():
        return torch.rand(x.shape, device=x.device) >= rate
    seed = np.random.SeedSequence([torch.initial_seed(), module_number])
    if x.is_cpu:  # four values from each 64-bit word; torch's CPU generator makes one value at a time
        values = np.random.SFC64(seed).random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
        return torch.from_numpy((values >= min(round(rate * 2**16), 2**16 - 1)).view(np.uint8)).view(x.shape)
    generator = None if x.is_meta else torch.Generator(x.device).manual_seed(int(seed.generate_state(1)[0]))
    return torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)


class Adapted(nn.Module):
    """Stands in for a frozen linear layer while it trains. The factors are fp32; the arithmetic is the layer's."""

    def __init__(self, base: nn.Linear, structure: Any) -> None:
        super().__init__()
        self.base, self.structure, self.enabled = base, structure, True

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return self.base(x)
        rows = x.reshape(-1, x.shape[-1])
        out = self.base(rows)
        return self.adapt(rows.to(out.dtype), out).view(*x.shape[:-1], -1)

    def factors(self) -> Factors:
        raise NotImplementedError

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        """x: [N, in]; out: [N, out], the frozen layer's result, which may be overwritten."""
        raise NotImplementedError


class Lora(Adapted):
    def __init__(self, base: nn.Linear, config: TrainConfig, number: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        # A stand-in of the same shape: PEFT would cast the factors to a real layer's dtype.
        stand_in = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
        stand_in.weight = nn.Parameter(torch.zeros(()).expand(base.weight.shape), requires_grad=False)
        options: dict[str, Any] = {"r": config.rank, "lora_alpha": config.alpha, "target_modules": ["layer"]}
        structure = inject_adapter_in_model(LoraConfig(**options), nn.ModuleDict({"layer": stand_in})).layer
        del structure.base_layer  # type: ignore[union-attr]
        super().__init__(base, structure)
        self.scale, self.dropout, self.number = self.structure.scaling["default"], config.dropout, number

    def factors(self) -> Factors:
        return {"lora_A": self.structure.lora_A["default"].weight, "lora_B": self.structure.lora_B["default"].weight}

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        down, up = (factor.to(x.dtype) for factor in self.factors().values())
        if not (self.training and self.dropout):
            return out.addmm_(F.linear(x, down) * self.scale, up.T)
        narrow = MaskedProduct.apply(x, dropout_mask(x, self.dropout, self.number), down)
        return out.addmm_(narrow * (self.scale / (1 - self.dropout)), up.T)


class Lokr(Adapted):
    def __init__(self, base: nn.Linear, config: TrainConfig, number: int) -> None:
        super().__init__(base, lokr_structure(base, shape_of(config)))
        self.scale = self.structure.scale

    def factors(self) -> Factors:
        return dict(self.structure.named_parameters())

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        w1, w2 = kronecker_factors(self.factors())
        w1 = w1 * self.scale
        out += KroneckerProduct.apply(x.unflatten(1, (w1.shape[1], -1)), w1.to(x.dtype), w2.to(x.dtype)).flatten(1)
        if not self.structure.wd:
            return out
        norms = checkpoint(self.adapted_norms, w1, w2, use_reentrant=False, preserve_rng_state=False)
        growth = self.structure.dora_scale.flatten() / norms - 1  # kept apart from the 1, which would swamp it in bf16
        return torch.addcmul(
            out, out if self.base.bias is None else out - self.base.bias.to(x.dtype), growth.to(x.dtype)
        )

    def adapted_norms(self, w1: Tensor, w2: Tensor) -> Tensor:
        return row_norms(weight_in_fp32(self.base) + torch.kron(w1.float(), w2.float()))


class Adapter:
    """All the adapted layers of one decoder."""

    def __init__(self, decoder: nn.Module, targets: list[str], config: TrainConfig) -> None:
        self.decoder, self.shape = decoder, shape_of(config)
        kind = Lora if config.adapter_type == "lora" else Lokr
        torch.default_generator.manual_seed(config.seed)  # on the CPU, so that every device starts alike
        self.layers: dict[str, Adapted] = {}
        for number, name in enumerate(targets):
            base: Any = decoder.get_submodule(name)
            self.layers[name] = kind(base, config, number)
            self.layers[name].structure.to(base.weight.device)
        self.parameters = {
            f"{name}.{part}": factor for name, layer in self.layers.items() for part, factor in layer.factors().items()
        }
        for text in loader_warnings(self.shape, targets):
            warn(text)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        try:
            for name, layer in self.layers.items():
                self.decoder.set_submodule(name, layer)
            yield
        finally:
            for name, layer in self.layers.items():
                self.decoder.set_submodule(name, layer.base)

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        try:
            for layer in self.layers.values():
                layer.enabled = False
            yield
        finally:
            for layer in self.layers.values():
                layer.enabled = True

    def file_scale(self, part: str) -> float:
        return self.shape["alpha"] / self.shape["rank"] if part == "lora_B" else 1.0

    def export(self, about: dict[str, Any] | None = None) -> AdapterWeights:
        modules = {
            name: {part: factor.detach().cpu() * self.file_scale(part) for part, factor in layer.factors().items()}
            for name, layer in self.layers.items()
        }
        return AdapterWeights(self.shape, modules, about or {})

    @torch.no_grad()
    def start_from(self, modules: dict[str, Factors]) -> None:
        for name, factors in modules.items():
            for part, tensor in factors.items():
                self.parameters[f"{name}.{part}"].copy_(tensor / self.file_scale(part))
