"""Putting LoRA and DoRA (through PEFT) or LoKr (through LyCORIS) on a decoder.

The libraries build and initialise the adapters. Their forward passes are the definition, and ours give the same
results with less time and memory. Both take seconds to import, so that waits until the input has been checked.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .checkpoint import AdapterWeights, Factors, kronecker_factors, layer_number, row_norms, weight_in_fp32
from .console import InputError, suggestion
from .device import CPU, seeded
from .fast import KroneckerProduct, MaskedProduct
from .foreign_adapters import lokr_structure
from .options import ADAPTER_SHAPE, TrainConfig

MLP_TARGETS = ("gate_proj", "up_proj", "down_proj")
MASK_SPACING = 16  # values between two layers' views of the dropout mask, which keeps each view aligned


# Which layers


def linear_shapes(decoder: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(layer.weight.shape) for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear)}


def is_named(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def layer_numbers(text: str, last_layer: int) -> set[int]:
    """text: such as 0-11,20."""
    numbers: set[int] = set()
    for span in text.replace(" ", "").split(","):
        ends = [int(end) for end in span.split("-")]
        if not ends[0] <= ends[-1] <= last_layer:
            raise InputError(f"--layers {text} does not fit; give rising ranges within 0-{last_layer}")
        numbers.update(range(ends[0], ends[-1] + 1))
    return numbers


def choose_targets(decoder: nn.Module, config: TrainConfig) -> list[str]:
    names = list(linear_shapes(decoder))
    wanted = config.target_modules + MLP_TARGETS if config.target_mlp else config.target_modules
    for target in wanted:
        if not any(is_named(name, target) for name in names):
            leaves = sorted({name.rpartition(".")[2] for name in names}) or ["none"]
            raise InputError(
                f"no linear layer is named {target}: there are {', '.join(leaves)}; {suggestion(target, leaves)}"
            )
    chosen = [name for name in names if any(is_named(name, target) for target in wanted)]
    if config.attention_type != "both":
        other_block = "cross_attn" if config.attention_type == "self" else "self_attn"
        chosen = [name for name in chosen if other_block not in name.split(".")]
    if config.layers:
        numbers = layer_numbers(config.layers, last_layer=max(layer_number(name) or 0 for name in names))
        chosen = [name for name in chosen if layer_number(name) in numbers]
    if not chosen:
        raise InputError("--target-modules, --attention-type and --layers together leave nothing to adapt; widen one")
    return chosen


def shape_of(config: TrainConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ["adapter_type", *ADAPTER_SHAPE[config.adapter_type]]}


def parameter_count(outputs: int, inputs: int, config: TrainConfig) -> int:
    """For one layer of this size, without the one value a row that weight decomposition adds."""
    if config.adapter_type != "lokr":
        return config.rank * (inputs + outputs)
    with seeded(CPU, 0):
        plain_shape = shape_of(config) | {"lokr_weight_decompose": False}
        structure = lokr_structure(nn.Linear(inputs, outputs, device="meta"), plain_shape)
    return sum(factor.numel() for factor in structure.parameters())


# The adapted layers


class Adapted(nn.Module):
    """Stands in for a frozen linear layer while it trains. The factors are fp32, and the arithmetic is the layer's."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.enabled = True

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

    def decomposed(self, out: Tensor, rescaled: Tensor, norms: Tensor) -> Tensor:
        """Weight decomposition gives each row of the adapted weight a learned length.

        rescaled: [N, out], the adapted layer's result; norms: [out], the present lengths of its rows.
        """
        if self.base.bias is not None:
            rescaled = rescaled - self.base.bias.to(out.dtype)
        # The growth is kept apart from the 1, which would swamp it in bf16.
        growth = self.factors()["dora_scale"].flatten() / norms - 1
        return torch.addcmul(out, rescaled, growth.to(out.dtype))


def inject_with_peft(decoder: nn.Module, targets: list[str], config: TrainConfig) -> dict[str, Any]:
    """Replaces the targets by PEFT's own layers, with fp32 factors on the CPU, and returns those."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners import lora

    peft_config = LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        use_dora=config.adapter_type == "dora",
        target_modules="|".join(re.escape(f"decoder.{name}") for name in targets),
    )
    # Told which layer to use, PEFT does not probe its quantisation libraries. Colab's old torchao fails that probe.
    peft_config._register_custom_module({nn.Linear: lora.Linear})
    # PEFT leaves its config on the module that it is given, so it is given a holder.
    inject_adapter_in_model(peft_config, nn.ModuleDict({"decoder": decoder}))

    # PEFT has rounded the factors to the frozen layers' dtype, so they are drawn again.
    torch.default_generator.manual_seed(config.seed)
    layers: dict[str, Any] = {name: decoder.get_submodule(name) for name in targets}
    for layer in layers.values():
        layer.lora_A["default"] = nn.Linear(layer.in_features, config.rank, False, CPU, torch.float32)
        layer.lora_B["default"] = nn.Linear(config.rank, layer.out_features, False, CPU, torch.float32)
        layer.reset_lora_parameters("default", True)
        if peft_config.use_dora:
            lengths = row_norms(weight_in_fp32(layer.base_layer).cpu())
            layer.lora_magnitude_vector["default"].weight = nn.Parameter(lengths)
    return layers


class Lora(Adapted):
    """The forward pass of a PEFT layer, in the compute dtype and with its view of the shared dropout mask."""

    def __init__(self, peft_layer: Any, mask: Tensor, dropout: float) -> None:
        super().__init__(peft_layer.base_layer)
        self.peft_layer = peft_layer
        self.scale = peft_layer.scaling["default"]
        self.mask = mask
        self.dropout = dropout

    def factors(self) -> Factors:
        return {"lora_A": self.peft_layer.lora_A["default"].weight, "lora_B": self.peft_layer.lora_B["default"].weight}

    def kept(self, x: Tensor) -> Tensor:
        """1 for each value of x that dropout keeps, else 0."""
        mask = self.mask
        if x.numel() > len(mask):  # a lent module may have more tokens than ours would
            mask = mask.repeat(math.ceil(x.numel() / len(mask)))
        return mask[: x.numel()].view_as(x)

    def narrow(self, x: Tensor) -> Tensor:
        """[N, in] -> [N, rank], after dropout, and with the scale multiplied in."""
        down = self.factors()["lora_A"].to(x.dtype)
        if self.training and self.dropout:
            return MaskedProduct.apply(x, self.kept(x), down) * (self.scale / (1 - self.dropout))
        return F.linear(x, down) * self.scale

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        up = self.factors()["lora_B"].to(x.dtype)
        return out.addmm_(self.narrow(x), up.T)


class Dora(Lora):
    def factors(self) -> Factors:
        return super().factors() | {"dora_scale": self.peft_layer.lora_magnitude_vector["default"].weight}

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        factors = self.factors()
        # As in the paper and in PEFT, no gradient flows through the norms.
        with torch.no_grad():
            change = factors["lora_B"] @ factors["lora_A"]
            norms = row_norms(torch.add(weight_in_fp32(self.base), change, alpha=self.scale))
        change_out = F.linear(self.narrow(x), factors["lora_B"].to(x.dtype))
        adapted_out = out + change_out
        if not (self.training and self.dropout):
            return self.decomposed(adapted_out, adapted_out, norms)
        # PEFT rescales what the frozen layer makes of the input after dropout, which takes a second product.
        out_after_dropout = self.base(x * self.kept(x) / (1 - self.dropout))
        return self.decomposed(adapted_out, out_after_dropout + change_out, norms)


class Lokr(Adapted):
    """The forward pass of a LyCORIS module. Its own computes (W + ΔW) - W, which in bf16 loses much of ΔW."""

    def __init__(self, base: nn.Linear, shape: dict[str, Any]) -> None:
        super().__init__(base)
        self.structure = lokr_structure(base, shape, weight_in_fp32(base) if shape["lokr_weight_decompose"] else None)
        self.scale = self.structure.scale

    def factors(self) -> Factors:
        return dict(self.structure.named_parameters())

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        w1, w2 = kronecker_factors(self.factors())
        w1 = w1 * self.scale
        groups = x.unflatten(1, (w1.shape[1], -1))
        out += KroneckerProduct.apply(groups, w1.to(x.dtype), w2.to(x.dtype)).flatten(1)
        if not self.structure.wd:
            return out
        # Recomputing the norms spares keeping the whole adapted weight in fp32.
        norms = checkpoint(self.adapted_norms, w1, w2, use_reentrant=False, preserve_rng_state=False)
        return self.decomposed(out, out, norms)

    def adapted_norms(self, w1: Tensor, w2: Tensor) -> Tensor:
        return row_norms(weight_in_fp32(self.base) + torch.kron(w1.float(), w2.float()))


# All of them together


class Adapter:
    """The adapted layers of one decoder, their parameters and gradient, and the dropout mask that they share."""

    def __init__(self, layers: dict[str, Adapted], mask: Tensor, config: TrainConfig) -> None:
        self.layers = layers
        self.mask = mask
        self.dropout = config.dropout
        self.shape = shape_of(config)
        self.parameters: dict[str, Tensor] = {}
        for name, layer in layers.items():
            for part, factor in layer.factors().items():
                factor.data = factor.data.to(mask.device)
                self.parameters[f"{name}.{part}"] = factor
        # Every gradient is a view of one lasting tensor. Graphs add into it, and processes exchange it in one call.
        sizes = [weight.numel() for weight in self.parameters.values()]
        self.gradient = torch.zeros(sum(sizes), device=mask.device, dtype=torch.float32)
        for weight, view in zip(self.parameters.values(), self.gradient.split(sizes), strict=True):
            weight.grad = view.view_as(weight)
        # These always hold the trained values, even while the parameters stand for the average.
        self.trained = {name: weight.detach() for name, weight in self.parameters.items()}
        self.ema_decay = config.ema_decay
        self.average = {name: weight.clone() for name, weight in self.trained.items() if config.ema_decay}

    def update_average(self, step: int) -> None:
        # The warm-up keeps the untrained start from lingering in a short run.
        decay = min(self.ema_decay, (1 + step) / (10 + step))
        for name, average in self.average.items():
            average.lerp_(self.trained[name], 1 - decay)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the layers use the averaged weights, if the run keeps an average."""
        try:
            for name, average in self.average.items():
                self.parameters[name].data = average
            yield
        finally:
            for name in self.average:
                self.parameters[name].data = self.trained[name]

    def draw_dropout(self, seed: int) -> None:
        """One mask a pass, drawn before it, so that recomputing, compiling and graphs all see the same one."""
        if self.mask.numel():
            generator = torch.Generator(self.mask.device).manual_seed(seed)
            self.mask.bernoulli_(1 - self.dropout, generator=generator)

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
        """Files have alpha / rank multiplied into B, because ComfyUI and diffusers ignore their config."""
        return self.shape["alpha"] / self.shape["rank"] if part == "lora_B" else 1.0

    def export(self, weights: dict[str, Tensor], about: dict[str, Any]) -> AdapterWeights:
        """A copy on the CPU. weights: under the names of `parameters`, either as trained or averaged."""
        modules: dict[str, Factors] = {name: {} for name in self.layers}
        for key, weight in weights.items():
            name, _, part = key.rpartition(".")
            factor = weight.detach().cpu() * self.file_scale(part)
            modules[name][part] = factor.view(-1, 1) if part == "dora_scale" else factor
        return AdapterWeights(self.shape, modules, about)

    def start_from(self, modules: dict[str, Factors]) -> None:
        for name, factors in modules.items():
            for part, factor in factors.items():
                weight = self.trained[f"{name}.{part}"]
                weight.copy_(factor.reshape(weight.shape) / self.file_scale(part))
        for name, average in self.average.items():
            average.copy_(self.trained[name])


def adapted_layers(decoder: nn.Module, bases: dict[str, Any], config: TrainConfig, mask: Tensor) -> dict[str, Adapted]:
    if config.adapter_type == "lokr":
        return {name: Lokr(base, shape_of(config)) for name, base in bases.items()}
    kind = Dora if config.adapter_type == "dora" else Lora
    view_length = len(mask) - MASK_SPACING * len(bases)
    layers: dict[str, Adapted] = {}
    for number, (name, peft_layer) in enumerate(inject_with_peft(decoder, list(bases), config).items()):
        layers[name] = kind(peft_layer, mask[MASK_SPACING * number :][:view_length], config.dropout)
    return layers


@contextlib.contextmanager
def injected(
    decoder: nn.Module, targets: list[str], config: TrainConfig, device: torch.device, dtype: torch.dtype, tokens: int
) -> Iterator[Adapter]:
    """Puts a fresh adapter on the decoder, and takes it off afterwards. tokens: of the largest batch."""
    bases: dict[str, Any] = {name: decoder.get_submodule(name) for name in targets}
    mask_length = 0
    if config.dropout and config.adapter_type != "lokr":
        widest_input = max(base.in_features for base in bases.values())
        mask_length = tokens * widest_input + MASK_SPACING * len(targets)
    mask = torch.ones(mask_length, device=device, dtype=dtype)
    try:
        # The factors are drawn on the CPU, so that every device starts alike.
        with seeded(CPU, config.seed):
            layers = adapted_layers(decoder, bases, config, mask)
        for name, layer in layers.items():
            decoder.set_submodule(name, layer)
        yield Adapter(layers, mask, config)
    finally:
        for name, base in bases.items():
            decoder.set_submodule(name, base)
