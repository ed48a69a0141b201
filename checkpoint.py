"""Adapters to and from safetensors: saving one, loading one, and applying it to a decoder.

LoRA and DoRA are stored in PEFT's form, and LoKr in LyCORIS's. foreign_adapters.py knows other programs' forms.
The rest of a run's checkpoint, such as the optimizer's state, is in run_folder.py.
"""

import base64
import itertools
import json
import math
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from . import foreign_adapters
from .console import InputError, RunError, listing
from .files import write_json, write_tensors
from .foreign_adapters import CONVOLUTION, PEFT_STEM, AdapterFile, Factors, StoredModule, changed_shape, split_ranks
from .options import ADAPTER_SHAPE, OPTIONS

LORA_FILE = "adapter_model.safetensors"
LORA_CONFIG = foreign_adapters.PEFT_CONFIG
LOKR_FILE = "lokr_weights.safetensors"
ADAPTER_FILES = [LORA_FILE, LORA_CONFIG, LOKR_FILE]

# Our two entries in a file's metadata. Each is a JSON object with a format_version.
ABOUT_KEY = "acestep_lora"
COMFYUI_KEY = "acestep_lora_comfyui"
FORMAT_VERSION = 1

AnyModule = TypeVar("AnyModule", bound=nn.Module)


@dataclass
class AdapterWeights:
    """An adapter in memory. Each module has the factors of one kind:

    LoRA: lora_A [rank, in] and lora_B [out, rank]. alpha / rank is already multiplied into lora_B.
    LoKr: lokr_w1 and lokr_w2, each whole or split into _a and _b. Their scale follows from the shape.
    DoRA, and LoKr with weight decomposition, also have dora_scale [out, 1]: the length of each adapted row.
    """

    shape: dict[str, Any]  # adapter_type and that type's options, under TrainConfig's names
    modules: dict[str, Factors]
    about: dict[str, Any] = field(default_factory=dict)  # how it was trained, if we trained it

    @property
    def is_lokr(self) -> bool:
        return self.shape["adapter_type"] == "lokr"

    @property
    def is_decomposed(self) -> bool:
        return any("dora_scale" in factors for factors in self.modules.values())

    def scale(self, module: str) -> float:
        """What the product of this module's factors is still to be multiplied by."""
        if split_ranks(self.modules[module]):
            return self.shape["lokr_linear_alpha"] / self.shape["lokr_linear_dim"]
        return 1.0

    def change(self, module: str, weight: Tensor) -> Tensor:
        """W' - W for this module's weight W, in fp32."""
        factors = {part: tensor.to(weight.device) for part, tensor in self.modules[module].items()}
        return weight_change(factors, self.scale(module), weight)


# Saving


def write_adapter(folder: Path, adapter: AdapterWeights) -> None:
    if not_finite(adapter):
        raise RunError("the adapter holds NaN or infinity and was not saved; resume with a lower --lr")
    folder.mkdir(parents=True, exist_ok=True)
    if adapter.is_lokr:
        write_tensors(folder / LOKR_FILE, lycoris_tensors(adapter), metadata_of(adapter))
    else:
        write_tensors(folder / LORA_FILE, peft_tensors(adapter), metadata_of(adapter))
        write_json(folder / LORA_CONFIG, peft_config(adapter))


def not_finite(adapter: AdapterWeights) -> list[str]:
    return [
        f"{name}.{part}"
        for name, factors in adapter.modules.items()
        for part, tensor in factors.items()
        if not tensor.isfinite().all()
    ]


def peft_tensors(adapter: AdapterWeights) -> dict[str, Tensor]:
    tensors = {}
    for name, factors in adapter.modules.items():
        tensors[f"{PEFT_STEM}{name}.lora_A.weight"] = factors["lora_A"]
        tensors[f"{PEFT_STEM}{name}.lora_B.weight"] = factors["lora_B"]
        if "dora_scale" in factors:
            peft_shape = (1, -1, 1) if name == CONVOLUTION else (-1,)
            tensors[f"{PEFT_STEM}{name}.lora_magnitude_vector"] = factors["dora_scale"].reshape(peft_shape)
    return tensors


def peft_config(adapter: AdapterWeights) -> dict[str, Any]:
    # ComfyUI and diffusers ignore this file. With the scale inside lora_B and alpha = rank, they agree with PEFT.
    rank = adapter.shape["rank"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(adapter.modules)}
    if adapter.is_decomposed:
        config["use_dora"] = True
    return config


def lycoris_tensors(adapter: AdapterWeights) -> dict[str, Tensor]:
    tensors = {}
    for name, factors in adapter.modules.items():
        stem = "lycoris_" + name.replace(".", "_")
        for part, tensor in factors.items():
            tensors[f"{stem}.{part}"] = tensor
        ranks = split_ranks(factors) or [adapter.shape["lokr_linear_dim"]]
        tensors[f"{stem}.alpha"] = torch.tensor(adapter.scale(name) * ranks[-1])
    return tensors


def metadata_of(adapter: AdapterWeights) -> dict[str, str]:
    about = json.dumps({"format_version": FORMAT_VERSION, **adapter.about})
    if not adapter.is_lokr:
        return {ABOUT_KEY: about, "format": "pt"}
    # The official app rebuilds a LoKr from this config alone, and misreads it when one of these four is on.
    config = foreign_adapters.lycoris_options(adapter.shape)
    config |= {"use_tucker": False, "use_scalar": False, "bypass_mode": False, "rs_lora": False}
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in adapter.modules})
    return {ABOUT_KEY: about, "format": "lycoris", "algo": "lokr", "lokr_config": json.dumps(config)}


# Loading


def find_adapter(path: Path) -> Path:
    """The file of weights that a user means by a file, an adapter's folder or a run's folder."""
    if path.name == LORA_CONFIG and path.is_file():
        return path.with_name(LORA_FILE) if path.with_name(LORA_FILE).is_file() else find_adapter(path.parent)
    if path.is_file():
        return path
    for folder in (path, path / "adapter", path / "final", path / "final" / "adapter"):
        for patterns in ([LORA_FILE, LOKR_FILE], [foreign_adapters.PEFT_PICKLE], ["[!.]*.safetensors"]):
            found = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
            if len(found) > 1:
                raise InputError(f"{folder} holds {listing(file.name for file in found)}; name the file that you mean")
            if found:
                return found[0]
    raise InputError(f"{path} is not an adapter; name a .safetensors file, or the folder that holds one")


def read_adapter(location: str | os.PathLike[str]) -> AdapterWeights:
    """Anyone's LoRA, DoRA or LoKr, as the library that wrote it would apply it."""
    file = foreign_adapters.open_adapter_file(find_adapter(Path(location).expanduser()))
    try:
        about = our_entry(file, ABOUT_KEY)
        if trigger := file.metadata.get("modelspec.trigger_phrase") or file.metadata.get("hot_step_trigger"):
            about.setdefault("trigger", trigger)
        lokr_config = foreign_adapters.lokr_config_of(file)
        modules = foreign_adapters.read_modules(file, ABOUT_KEY in file.metadata, lokr_config)
        if any("lora_A" in stored.factors for stored in modules.values()):
            adapter = lora_from(modules, about)
        else:
            adapter = lokr_from(modules, about, lokr_config)
        restore_trained_lengths(adapter, file)
        for name, factors in adapter.modules.items():
            conform_row_lengths(name, factors)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError, ArithmeticError, re.error) as error:
        # Settings and shapes come from other programs, or were edited by hand, and can be wrong in any way.
        raise InputError(f"{file.path} is not a usable adapter: {error}; export it again") from error
    if diverged := not_finite(adapter):
        raise InputError(f"{file.path} holds NaN or infinity in {listing(diverged)}; take an earlier save of its run")
    return adapter


def our_entry(file: AdapterFile, key: str) -> dict[str, Any]:
    entry = dict(json.loads(file.metadata.get(key, "{}")))
    if entry.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{file.path} was written by a newer acestep-lora; update this one")
    return entry


def lora_from(stored_modules: dict[str, StoredModule], about: dict[str, Any]) -> AdapterWeights:
    rank = max(len(stored.factors["lora_A"]) for stored in stored_modules.values())
    adapter = AdapterWeights({}, {}, about)
    for name, stored in stored_modules.items():
        down = stored.factors["lora_A"]
        up = stored.factors["lora_B"].mul_(stored.scale)
        # Zeros up to the largest rank change nothing, and one rank suits every loader.
        if spare := rank - len(down):
            down = torch.cat([down, down.new_zeros(spare, *down.shape[1:])])
            up = torch.cat([up, up.new_zeros(len(up), spare, *up.shape[2:])], dim=1)
        adapter.modules[name] = stored.factors | {"lora_A": down, "lora_B": up}
    # Alpha is needed only to go on training from the adapter. Ours record it, and for others it follows from the scale.
    last_scale = abs(list(stored_modules.values())[-1].scale) or 1.0
    alpha = float(about.get("settings", {}).get("alpha", last_scale * rank))
    adapter.shape = {"adapter_type": "dora" if adapter.is_decomposed else "lora", "rank": rank, "alpha": alpha}
    return adapter


def lokr_from(stored_modules: dict[str, StoredModule], about: dict[str, Any], config: dict[str, Any]) -> AdapterWeights:
    shape = {name: config.get(name.removeprefix("lokr_"), OPTIONS[name].default) for name in ADAPTER_SHAPE["lokr"]}
    modules = {name: stored.factors for name, stored in stored_modules.items()}
    adapter = AdapterWeights({"adapter_type": "lokr", **shape}, modules, about)
    adapter.shape["lokr_weight_decompose"] = adapter.is_decomposed
    for name, factors in modules.items():
        # Whatever of the file's scale does not follow from the shape goes into the first factor.
        first = "lokr_w1" if "lokr_w1" in factors else "lokr_w1_a"
        factors[first] = factors[first] * (stored_modules[name].scale / adapter.scale(name))
    return adapter


def restore_trained_lengths(adapter: AdapterWeights, file: AdapterFile) -> None:
    """In a file for ComfyUI, dora_scale suits that app's rule. The metadata keeps the values that were trained."""
    if COMFYUI_KEY not in file.metadata:
        return
    try:
        trained = safetensors.torch.load(base64.b64decode(our_entry(file, COMFYUI_KEY)["trained_dora_scales"]))
    except SafetensorError as error:
        raise ValueError(f"its {COMFYUI_KEY} metadata is damaged") from error
    for name, factors in adapter.modules.items():
        if "dora_scale" in factors:
            factors["dora_scale"] = trained[name]


def conform_row_lengths(name: str, factors: Factors) -> None:
    """Gives dora_scale the shape that LyCORIS and ComfyUI expect, or refuses one that is not a value a row."""
    rows, _ = changed_shape(factors)
    if "dora_scale" not in factors:
        return
    lengths = factors["dora_scale"]
    if len(lengths) != rows or lengths.numel() != rows:
        raise ValueError("its weight decomposition is over the inputs (wd_on_output is off), not over the outputs")
    factors["dora_scale"] = lengths.reshape((rows, 1, 1) if name == CONVOLUTION else (rows, 1))


# Applying


def kronecker_factors(factors: Factors) -> tuple[Tensor, Tensor]:
    """Both whole, as matrices. A convolution's kernel counts among the second one's columns."""
    first = factors["lokr_w1"] if "lokr_w1" in factors else factors["lokr_w1_a"] @ factors["lokr_w1_b"]
    second = factors["lokr_w2"] if "lokr_w2" in factors else factors["lokr_w2_a"] @ factors["lokr_w2_b"]
    return first, second.flatten(1)


def factor_product(factors: Factors) -> Tensor:
    """[out, in]"""
    if "lora_A" in factors:
        return factors["lora_B"].flatten(1) @ factors["lora_A"].flatten(1)
    return torch.kron(*kronecker_factors(factors))


def row_norms(weight: Tensor) -> Tensor:
    """weight: [out, in]. The epsilon is LyCORIS's."""
    return torch.linalg.vector_norm(weight, dim=1) + torch.finfo(torch.float32).eps


def weight_change(factors: Factors, scale: float, weight: Tensor) -> Tensor:
    """W' - W, in the shape of W."""
    change = scale * factor_product(factors)
    if "dora_scale" in factors:
        # Weight decomposition: the factors give each row its direction, and dora_scale gives its length.
        rows = weight.flatten(1) + change
        stretch = factors["dora_scale"].flatten() / row_norms(rows)
        change = rows * stretch[:, None] - weight.flatten(1)
    return change.view_as(weight)


def weight_in_fp32(layer: nn.Linear | nn.Conv1d) -> Tensor:
    """An int8 layer has a scale for each row."""
    weight = layer.weight.detach().float()
    row_scales = getattr(layer, "row_scales", None)
    return weight if row_scales is None else weight * row_scales


def match_modules(adapter: AdapterWeights, shapes: dict[str, tuple[int, ...]], origin: object) -> dict[str, str]:
    """Each of the adapter's modules, with its name among a model's weight shapes. All must be there and fit."""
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
    """A forward hook. It reads the layer's weight only now, since an offloaded one has just arrived."""
    x = inputs[0]
    factors = loaded.on(x.device)
    if isinstance(layer, nn.Linear) and factors.keys() == {"lora_A", "lora_B"}:
        narrow = F.linear(x, factors["lora_A"].to(x.dtype))
        return out + F.linear(loaded.strength * narrow, factors["lora_B"].to(x.dtype))
    change = loaded.strength * weight_change(factors, loaded.scale, weight_in_fp32(layer))
    if isinstance(layer, nn.Conv1d):
        return out + F.conv1d(x, change.to(x.dtype), stride=layer.stride)
    return out + F.linear(x, change.to(x.dtype))


def load_adapter(decoder: AnyModule, path: str | os.PathLike[str], strength: float = 1.0) -> AnyModule:
    """Applies any LoRA, DoRA or LoKr to the decoder, for inference, and returns the decoder.

    Each call adds strength x (W' - W) through hooks, because merging into bf16 weights would round small changes away.
    """
    if not math.isfinite(strength):
        raise InputError(f"the strength cannot be {strength}; give a number such as 1.0")
    attach(decoder, read_adapter(path), strength, path)
    return decoder.eval()


def attach(decoder: nn.Module, adapter: AdapterWeights, strength: float, origin: object) -> ExitStack:
    """Closing the result takes the adapter off again. origin: what an error calls the adapter."""
    layers = {name: layer for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d)}
    shapes = {name: tuple(layer.weight.shape) for name, layer in layers.items()}
    undo = ExitStack()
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


def layer_number(name: str) -> int | None:
    match = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def with_whole_factors(adapter: AdapterWeights) -> AdapterWeights:
    modules = {}
    for name, factors in adapter.modules.items():
        first, second = kronecker_factors(factors)
        if name == CONVOLUTION and second.shape[1] % foreign_adapters.KERNEL_SIZE == 0:
            second = second.unflatten(1, (-1, foreign_adapters.KERNEL_SIZE))
        modules[name] = {"lokr_w1": first * adapter.scale(name), "lokr_w2": second}
        if "dora_scale" in factors:
            modules[name]["dora_scale"] = factors["dora_scale"]
    shape = adapter.shape | {"lokr_full_matrix": True, "lokr_linear_dim": factor_sizes(adapter)[-1]}
    return AdapterWeights(shape, modules, adapter.about)


def factor_sizes(adapter: AdapterWeights) -> list[int]:
    matrices = [matrix for factors in adapter.modules.values() for matrix in kronecker_factors(factors)]
    return sorted({size for matrix in matrices for size in matrix.shape})


def rebuildable(adapter: AdapterWeights) -> AdapterWeights:
    """The same change, under one shape from which PEFT or LyCORIS builds exactly these factors.

    The official app's loader needs that, and so does training on from the adapter.
    """
    if adapter.is_decomposed and not all("dora_scale" in factors for factors in adapter.modules.values()):
        raise InputError("only some of the adapter's modules have weight decomposition; use `merge` instead")
    if not adapter.is_lokr:
        return adapter
    # Settings are tried until LyCORIS builds factors of these sizes. Its `factor` is an upper limit for the first
    # factor's size, so it may lie just above one of the sizes, and -1 is no limit.
    sizes = factor_sizes(adapter)
    limits = [adapter.shape["lokr_factor"], -1, *sizes, *(size + 1 for size in sizes)]
    for layout, limit, unbalanced in itertools.product((adapter, with_whole_factors(adapter)), limits, (False, True)):
        shape = layout.shape | {"lokr_factor": limit, "lokr_unbalanced_factorization": unbalanced}
        if all(foreign_adapters.is_built_by(shape, name, factors) for name, factors in layout.modules.items()):
            return AdapterWeights(shape, layout.modules, adapter.about)
    raise InputError(f"no single LoKr setting builds the factors of {listing(adapter.modules, 3)}; use `merge` instead")
