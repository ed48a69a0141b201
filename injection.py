"""LoRA (PEFT) and LoKr (LyCORIS) behind one small type.

The libraries build and initialise the factors, and the forward passes are ours. Both take seconds to import, so
that waits until the input has been checked.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .adapter_files import AdapterWeights, Factors, changed_shape, kronecker_factors, row_norms, split_ranks
from .lean_ops import KroneckerProduct, MaskedProduct, weight_in_fp32
from .messages import InputError, listing, suggestion, warn
from .options import ADAPTER_SHAPE, TrainConfig


def shape_of(config: TrainConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ["adapter_type", *ADAPTER_SHAPE[config.adapter_type]]}


def linear_shapes(decoder: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(layer.weight.shape) for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear)}


def layer_number(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"(?:^|\.)layers\.(\d+)\.", name)) else None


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


def loader_warnings(shape: dict[str, Any], modules: list[str]) -> list[str]:
    if shape.get("lokr_weight_decompose"):
        return ["ComfyUI is reported to normalise weight decomposition differently, so this may sound different there"]
    if shape["adapter_type"] == "lora" and not any(name.endswith(("q_proj", "k_proj")) for name in modules):
        return ["diffusers silently applies nothing from a LoRA without q_proj or k_proj; the other loaders are fine"]
    return []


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


def lokr_structure(base: nn.Linear, shape: dict[str, Any]) -> Any:
    """Built directly, because LyCORIS's presets are global and outlive a network."""
    from lycoris.logging import logger
    from lycoris.modules.lokr import LokrModule

    options = {name.removeprefix("lokr_"): shape[name] for name in ADAPTER_SHAPE["lokr"]}
    stand_in = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
    if options["weight_decompose"]:
        stand_in.weight = nn.Parameter(weight_in_fp32(base), requires_grad=False)
    was_disabled, logger.disabled = logger.disabled, True  # it warns of whole factors, which are the default here
    structure = LokrModule(
        "", stand_in, lora_dim=options.pop("linear_dim"), alpha=options.pop("linear_alpha"), **options
    )
    logger.disabled = was_disabled
    stand_in.weight = nn.Parameter(torch.empty(0))  # no fp32 copy of the weight stays behind
    return structure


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


def rebuildable(adapter: AdapterWeights) -> AdapterWeights:
    """The same change, under a shape from which LyCORIS builds exactly these factors, as the official loader needs."""
    if adapter.shape["adapter_type"] == "lora":
        return adapter
    whole = {}
    for name, factors in adapter.modules.items():
        w1, w2 = kronecker_factors(factors)
        whole[name] = {"lokr_w1": w1 * adapter.lokr_scale(factors), "lokr_w2": w2}
        whole[name] |= {part: factors[part] for part in factors.keys() & {"dora_scale"}}
    ranks = [rank for factors in adapter.modules.values() for rank in split_ranks(factors)]
    sizes = sorted(
        {size for factors in whole.values() for part in ("lokr_w1", "lokr_w2") for size in factors[part].shape}
    )
    layouts: list[tuple[dict, dict]] = (
        [(adapter.modules, {})] if set(ranks) <= {adapter.shape["lokr_linear_dim"]} else []
    )
    layouts.append((whole, {"lokr_full_matrix": True, "lokr_linear_dim": sizes[-1]}))
    factors_to_try = [adapter.shape["lokr_factor"], -1, *sizes]
    for (modules, changes), factor, swapped in itertools.product(layouts, factors_to_try, (False, True)):
        shape = adapter.shape | changes | {"lokr_factor": factor, "lokr_unbalanced_factorization": swapped}
        if all(is_built_by(shape, factors) for factors in modules.values()):
            return AdapterWeights(shape, modules, adapter.about)
    raise InputError(f"no single LoKr setting builds the factors of {listing(adapter.modules, 3)}; use `merge` instead")


def is_built_by(shape: dict[str, Any], factors: Factors) -> bool:
    rows, columns = changed_shape(factors)
    built = lokr_structure(nn.Linear(columns, rows, device="meta"), shape | {"lokr_weight_decompose": False})
    return {part: factor.shape for part, factor in built.named_parameters()} == {
        part: factor.shape for part, factor in factors.items() if part != "dora_scale"
    }
