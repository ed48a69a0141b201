"""Putting an adapter on a decoder: LoRA and DoRA as PEFT's own layers, and LoKr with LyCORIS's factors.

Both libraries take seconds to import, so that waits until the input has been checked.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checkpoint import AdapterMetadata, AdapterWeights, Checkpoint, Factors, lycoris_options
from .runtime import CPU, InputError, import_bitsandbytes_offline, listing, silenced, suggestion
from .settings import TARGET_SETTINGS, ResolvedConfig, Settings, TrainConfig, settings_of, shape_of

MLP_TARGETS = ("gate_proj", "up_proj", "down_proj")


# What each kind of adapter does to a weight


def kronecker_factors(factors: Factors) -> tuple[Tensor, Tensor]:
    """Return a LoKr's two factors as whole matrices. A convolution's kernel counts among the second one's columns."""
    first = factors["lokr_w1"] if "lokr_w1" in factors else factors["lokr_w1_a"] @ factors["lokr_w1_b"]
    second = factors["lokr_w2"] if "lokr_w2" in factors else factors["lokr_w2_a"] @ factors["lokr_w2_b"]
    return first, second.flatten(1)


def factor_product(factors: Factors) -> Tensor:
    """Return the unscaled change of the weight, [out, in]."""
    if "lora_A" in factors:
        return factors["lora_B"].flatten(1) @ factors["lora_A"].flatten(1)
    return torch.kron(*kronecker_factors(factors))


def row_norms(weight: Tensor) -> Tensor:
    """Return the length of each row of a weight [out, in]. The epsilon is LyCORIS's."""
    return torch.linalg.vector_norm(weight, dim=1) + torch.finfo(torch.float32).eps


def weight_change(factors: Factors, scale: float, weight: Tensor) -> Tensor:
    """Return the adapted weight minus the frozen weight, in the weight's shape."""
    change = scale * factor_product(factors)
    if "dora_scale" in factors:
        # Weight decomposition: the factors give each row its direction, and dora_scale gives its length.
        rows = weight.flatten(1) + change
        stretch = factors["dora_scale"].flatten() / row_norms(rows)
        change = rows * stretch[:, None] - weight.flatten(1)
    return change.view_as(weight)


def changed_shape(factors: Factors) -> tuple[int, int]:
    """Return the shape of the factors' product, without the cost of making it."""
    if "lora_A" in factors:
        return len(factors["lora_B"]), factors["lora_A"][0].numel()
    rows = columns = 1
    for name in ("lokr_w1", "lokr_w2"):
        left, right = (factors[name],) * 2 if name in factors else (factors[f"{name}_a"], factors[f"{name}_b"])
        if name not in factors and left.shape[1] != len(right):
            raise ValueError(f"its {name}_a and {name}_b do not fit each other")
        rows *= len(left)
        columns *= right[0].numel()
    return rows, columns


def weight_in_fp32(layer: nn.Linear | nn.Conv1d) -> Tensor:
    """Return a frozen layer's weight in fp32. An int8 layer has a scale for each row."""
    weight = layer.weight.detach().float()
    row_scales = getattr(layer, "row_scales", None)
    return weight if row_scales is None else weight * row_scales


# Which layers


def linear_shapes(decoder: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(layer.weight.shape) for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear)}


def is_named(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def layer_number(name: str) -> int | None:
    match = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def layer_numbers(text: str, last_layer: int) -> set[int]:
    """Return the numbers in a text such as 0-11,20."""
    numbers: set[int] = set()
    for span in text.replace(" ", "").split(","):
        ends = [int(end) for end in span.split("-")]
        if not ends[0] <= ends[-1] <= last_layer:
            raise InputError(f"--layers {text} does not fit; give rising ranges within 0-{last_layer}")
        numbers.update(range(ends[0], ends[-1] + 1))
    return numbers


def choose_targets(decoder: nn.Module, config: ResolvedConfig) -> list[str]:
    """Return the names of the linear layers that the settings choose."""
    names = list(linear_shapes(decoder))
    wanted = config.target_modules
    for target in wanted:
        if not any(is_named(name, target) for name in names):
            leaves = sorted({name.rpartition(".")[2] for name in names}) or ["none"]
            raise InputError(
                f"no linear layer is named {target}: there are {', '.join(leaves)}; {suggestion(target, leaves)}"
            )
    if config.target_mlp:
        wanted += MLP_TARGETS
    chosen = [name for name in names if any(is_named(name, target) for target in wanted)]
    if config.attention_type in ("self", "cross"):
        other_block = "cross_attn" if config.attention_type == "self" else "self_attn"
        chosen = [name for name in chosen if other_block not in name.split(".")]
    if config.layers:
        numbers = layer_numbers(config.layers, last_layer=max(layer_number(name) or 0 for name in names))
        chosen = [name for name in chosen if layer_number(name) in numbers]
    if not chosen:
        raise InputError("--target-modules, --attention-type and --layers together leave nothing to adapt; widen one")
    return chosen


def match_modules(adapter: AdapterWeights, shapes: dict[str, tuple[int, ...]], origin: object) -> dict[str, str]:
    """Return the model's name for each of the adapter's modules. Raise if one is missing or has another shape."""
    other_size = "It was made for another size of model: a 2B adapter does not fit XL, nor the reverse."
    names = {name.replace(".", "_"): name for name in shapes}  # LyCORIS's keys have lost their dots
    found = {}
    lacking = []
    for module, factors in adapter.modules.items():
        name = names.get(module.replace(".", "_"))
        if name is None:
            lacking.append(module)
        elif changed_shape(factors) == (shapes[name][0], math.prod(shapes[name][1:])):
            found[module] = name
        else:
            sizes = f"{list(changed_shape(factors))}, but here it is {list(shapes[name])}"
            raise InputError(f"{origin} changes {name} as {sizes}. {other_size} Use its own base.")
    if not lacking:
        return found
    if all(re.sub(r"^layers\.\d+\.", "layers.0.", module) in shapes for module in lacking):
        raise InputError(f"{origin} changes {listing(lacking)}, which this model lacks. {other_size} Use its own base.")
    raise InputError(f"{origin} changes {listing(lacking)}, which cannot be adapted in this decoder; use another")


def inherited_targets(
    decoder: nn.Module, config: TrainConfig, adapter: AdapterWeights | None, resumed: Checkpoint | None
) -> list[str] | None:
    """Return the layers that the run's origin dictates, or None if the settings choose them.

    This also renames the modules of --init-from's adapter to the decoder's names.
    """
    if adapter:
        names = match_modules(adapter, linear_shapes(decoder), config.init_from)
        adapter.modules = {names[module]: factors for module, factors in adapter.modules.items()}
        return [name for name in linear_shapes(decoder) if name in adapter.modules]
    if not resumed:
        return None
    # The releases did not make the settings follow --init-from's adapter, so unchanged settings keep the targets.
    asked = settings_of(config, TARGET_SETTINGS)
    is_unchanged = all(resumed.record["settings"].get(name) == value for name, value in asked.items())
    targets = resumed.record["identity"]["targets"]
    fits = set(targets) <= linear_shapes(decoder).keys()
    return targets if fits and (config.init_from or is_unchanged) else None


def settings_for_targets(decoder: nn.Module, targets: list[str]) -> Settings:
    """Return settings that choose exactly these layers, by short names if those suffice."""
    short_names = dict.fromkeys(re.sub(r"^layers\.\d+\.", "", name) for name in targets)
    matched = {name for name in linear_shapes(decoder) if any(is_named(name, short) for short in short_names)}
    names = short_names if matched == set(targets) else targets
    return {"target_modules": tuple(names), "attention_type": "both", "target_mlp": False, "layers": None}


# The adapted layers. Their factors are fp32, and are drawn on the CPU, so that every device starts alike.


def inject_lora(decoder: nn.Module, targets: list[str], config: ResolvedConfig) -> dict[str, Factors]:
    """Replace the targets by PEFT's LoRA or DoRA layers, and return their trainable factors."""
    import_bitsandbytes_offline()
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
    modules = {}
    for name in targets:
        layer: Any = decoder.get_submodule(name)
        layer.lora_A["default"] = nn.Linear(layer.in_features, config.rank, False, CPU, torch.float32)
        layer.lora_B["default"] = nn.Linear(config.rank, layer.out_features, False, CPU, torch.float32)
        layer.reset_lora_parameters("default", True)
        modules[name] = {"lora_A": layer.lora_A["default"].weight, "lora_B": layer.lora_B["default"].weight}
        if peft_config.use_dora:
            lengths = nn.Parameter(row_norms(weight_in_fp32(layer.base_layer).cpu()))
            layer.lora_magnitude_vector["default"].weight = lengths
            modules[name]["dora_scale"] = lengths
    return modules


def lokr_structure(base: nn.Linear | nn.Conv1d, shape: Settings, weight: Tensor | None = None) -> Any:
    """Return LyCORIS's module of fresh factors for a layer. It is built directly, because LyCORIS's presets are global.

    weight: the layer's weight in fp32, from whose rows weight decomposition starts.
    """
    import_bitsandbytes_offline()
    from lycoris.logging import logger
    from lycoris.modules.lokr import LokrModule

    # LyCORIS keeps hold of the layer that it is given, and cannot read an int8 one.
    stand_in: nn.Module
    if isinstance(base, nn.Conv1d):
        stand_in = nn.Conv1d(base.in_channels, base.out_channels, base.kernel_size[0], bias=False, device="meta")
    else:
        stand_in = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
    if weight is not None:
        stand_in.weight = nn.Parameter(weight, requires_grad=False)
    options = lycoris_options(shape)
    options["lora_dim"] = options.pop("linear_dim")
    options["alpha"] = options.pop("linear_alpha")
    with silenced(logger):  # it warns of whole factors, which are the default here
        structure = LokrModule("", stand_in, **options)
    stand_in.weight = nn.Parameter(torch.empty(0))  # no fp32 copy of the weight stays behind
    return structure


class LokrLayer(nn.Module):
    """A frozen layer with LyCORIS's factors. LyCORIS's own forward pass computes (W + ΔW) - W, which loses much of ΔW
    in bf16.
    """

    def __init__(self, base_layer: nn.Linear, shape: Settings) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.disable_adapters = False  # these two names and the method below are those of PEFT's layers
        weight = weight_in_fp32(base_layer) if shape["lokr_weight_decompose"] else None
        self.lycoris = lokr_structure(base_layer, shape, weight)

    def enable_adapters(self, enabled: bool) -> None:
        self.disable_adapters = not enabled

    def forward(self, x: Tensor) -> Tensor:
        out = self.base_layer(x)
        if self.disable_adapters:
            return out
        factors = dict(self.lycoris.named_parameters())
        change = weight_change(factors, self.lycoris.scale, weight_in_fp32(self.base_layer))
        return out + F.linear(x.to(out.dtype), change.to(out.dtype))


def inject_lokr(decoder: nn.Module, targets: list[str], config: ResolvedConfig) -> dict[str, Factors]:
    modules = {}
    for name in targets:
        base_layer: Any = decoder.get_submodule(name)
        layer = LokrLayer(base_layer, shape_of(config))
        decoder.set_submodule(name, layer)
        modules[name] = dict(layer.lycoris.named_parameters())
    return modules


INJECTORS = {"lora": inject_lora, "dora": inject_lora, "lokr": inject_lokr}


class Adapter:
    """The adapted layers of one decoder, with their weights, their gradient and their moving average (EMA)."""

    def __init__(self, layers: dict[str, Any], modules: dict[str, Factors], config: ResolvedConfig) -> None:
        self.layers = layers
        self.shape = shape_of(config)
        self.is_enabled = True
        self.weights = {f"{name}.{part}": one for name, factors in modules.items() for part, one in factors.items()}
        # Every .grad is a view of one tensor, which torchrun's processes exchange in one call.
        sizes = [weight.numel() for weight in self.weights.values()]
        self.gradient = torch.zeros(sum(sizes), device=config.device, dtype=torch.float32)
        self.storage = []  # each weight, with the tensors that hold its values and its gradient
        for weight, view in zip(self.weights.values(), self.gradient.split(sizes), strict=True):
            weight.data = weight.data.to(config.device)
            weight.grad = view.view_as(weight)
            self.storage.append((weight, weight.data, weight.grad))
        self.ema_decay = config.ema_decay
        self.ema = {name: weight.detach().clone() for name, weight in self.weights.items() if config.ema_decay}

    def zero_gradient(self) -> None:
        """Clear the gradient, and attach it again to each weight whose `.grad` was replaced or set to None."""
        self.gradient.zero_()
        for weight, _, grad in self.storage:
            if weight.grad is not grad:
                weight.grad = grad

    def restore_storage(self) -> None:
        """Move each weight that an optimizer gave a new `.data` back to its own memory, where CUDA graphs read it."""
        for weight, values, _ in self.storage:
            if weight.data_ptr() != values.data_ptr():
                weight.data = values.copy_(weight.data)

    def update_ema(self, step: int) -> None:
        # The warm-up keeps the untrained start from lingering in a short run.
        decay = min(self.ema_decay, (1 + step) / (10 + step))
        for name, average in self.ema.items():
            average.lerp_(self.weights[name].detach(), 1 - decay)

    @contextlib.contextmanager
    def using_ema(self) -> Iterator[None]:
        """Make the layers use the moving average of the weights inside the block, if the run keeps one."""
        trained = {name: self.weights[name].data for name in self.ema}
        try:
            for name, average in self.ema.items():
                self.weights[name].data = average
            yield
        finally:
            for name, weight in trained.items():
                self.weights[name].data = weight

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Make the decoder the base model inside the block."""
        try:
            self.set_enabled(False)
            yield
        finally:
            self.set_enabled(True)

    def set_enabled(self, enabled: bool) -> None:
        self.is_enabled = enabled
        for layer in self.layers.values():
            layer.enable_adapters(enabled)

    def file_scale(self, part: str) -> float:
        """Return what a factor is multiplied by in a file. alpha / rank goes into B, because ComfyUI and diffusers
        ignore the config.
        """
        return self.shape["alpha"] / self.shape["rank"] if part == "lora_B" else 1.0

    def export(self, weights: dict[str, Tensor], about: AdapterMetadata) -> AdapterWeights:
        """Return a copy of these weights on the CPU, as a file holds them. They are `self.weights` or `self.ema`."""
        modules: dict[str, Factors] = {name: {} for name in self.layers}
        for key, weight in weights.items():
            name, _, part = key.rpartition(".")
            factor = weight.detach().cpu() * self.file_scale(part)
            modules[name][part] = factor.view(-1, 1) if part == "dora_scale" else factor
        return AdapterWeights(self.shape, modules, about)

    def start_from(self, modules: dict[str, Factors]) -> None:
        """Set the weights to those of a saved adapter."""
        for key, weight in self.weights.items():
            name, _, part = key.rpartition(".")
            if part not in modules[name] or modules[name][part].numel() != weight.numel():
                raise InputError(f"{key} of --init-from's adapter does not fit its own config; run `convert` on it")
            weight.detach().copy_(modules[name][part].reshape(weight.shape) / self.file_scale(part))
        for key, average in self.ema.items():
            average.copy_(self.weights[key].detach())


@contextlib.contextmanager
def injected(decoder: nn.Module, targets: list[str], config: ResolvedConfig) -> Iterator[Adapter]:
    """Put a fresh adapter on the decoder inside the block."""
    base_layers = {name: decoder.get_submodule(name) for name in targets}
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)
            modules = INJECTORS[config.adapter_type](decoder, targets, config)
        yield Adapter({name: decoder.get_submodule(name) for name in targets}, modules, config)
    finally:
        for name, base_layer in base_layers.items():
            decoder.set_submodule(name, base_layer)


# Applying a saved adapter, for inference


class LoadedFactors(nn.Module):
    """One adapter's factors for one layer. They move with the decoder, and stay out of its state_dict."""

    def __init__(self, factors: Factors, scale: float, strength: float) -> None:
        super().__init__()
        self.scale = scale
        self.strength = strength
        for part, tensor in factors.items():
            # Seen as integers, they keep all their bits when the decoder is cast to bf16.
            self.register_buffer(part, tensor.view(torch.int32), persistent=False)

    def on(self, device: torch.device) -> Factors:
        return {part: bits.view(torch.float32).to(device) for part, bits in self.named_buffers()}


def add_change(loaded: LoadedFactors, layer: Any, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    """Add a loaded adapter's change to a layer's output, as a forward hook. The weight is read only now, since it may
    be offloaded.
    """
    x = inputs[0]
    factors = loaded.on(x.device)
    if isinstance(layer, nn.Linear) and factors.keys() == {"lora_A", "lora_B"}:
        down_projected = F.linear(x, factors["lora_A"].to(x.dtype))
        return out + F.linear(loaded.strength * down_projected, factors["lora_B"].to(x.dtype))
    change = loaded.strength * weight_change(factors, loaded.scale, weight_in_fp32(layer))
    if isinstance(layer, nn.Conv1d):
        return out + F.conv1d(x, change.to(x.dtype), stride=layer.stride)
    return out + F.linear(x, change.to(x.dtype))


def attach(decoder: nn.Module, adapter: AdapterWeights, strength: float, origin: object) -> contextlib.ExitStack:
    """Apply an adapter through hooks, because merging it into bf16 weights would round small changes away.

    Closing the result takes the adapter off again. origin: what an error calls the adapter.
    """
    layers = {name: layer for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d)}
    shapes = {name: tuple(layer.weight.shape) for name, layer in layers.items()}
    undo = contextlib.ExitStack()
    for module, name in match_modules(adapter, shapes, origin).items():
        layer = layers[name]
        loaded = LoadedFactors(adapter.modules[module], adapter.scale(module), strength)
        if not layer.weight.is_meta:
            loaded.to(layer.weight.device)
        child = f"loaded_adapter_{len(list(layer.children()))}"
        layer.add_module(child, loaded)
        undo.callback(delattr, layer, child)
        undo.enter_context(layer.register_forward_hook(partial(add_change, loaded)))
    return undo
