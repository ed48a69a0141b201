"""Adapter files: reading anyone's, writing the form that every loader reads alike, and applying one to a decoder."""

import itertools
import json
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .console import InputError, RunError, listing, warn
from .files import TensorFile, read_json, write_json, write_tensors
from .options import ADAPTER_SHAPE, OPTIONS, checked

LORA_FILE, LORA_CONFIG, LOKR_FILE = "adapter_model.safetensors", "adapter_config.json", "lokr_weights.safetensors"
PEFT_STEM = "base_model.model."
ABOUT_KEY = "acestep_lora"
ABOUT_VERSION = 1
KEY = re.compile(
    r"(?:base_model\.model\.|(?:model\.)?diffusion_model\.|lora_unet_|lycoris_)?(?:decoder[._])?(?P<module>.+?)\."
    r"(?P<part>lora_(?:A|B|down|up|magnitude_vector)|lokr_w[12](?:_[ab])?|lokr_t2|alpha|dora_scale)"
    r"(?:\.default)?(?:\.weight)?"
)
PART_NAMES = {"lora_down": "lora_A", "lora_up": "lora_B", "lora_magnitude_vector": "dora_scale"}
LOKR_PARTS = re.compile(r"(dora_scale )?(lokr_w1|lokr_w1_a lokr_w1_b) (lokr_w2|lokr_w2_a lokr_w2_b)")

Factors = dict[str, Tensor]
AnyModule = TypeVar("AnyModule", bound=nn.Module)


def kronecker_factors(factors: Factors) -> tuple[Tensor, Tensor]:
    w1, w2 = (factors[w] if w in factors else factors[f"{w}_a"] @ factors[f"{w}_b"] for w in ("lokr_w1", "lokr_w2"))
    return w1, w2.flatten(1)


def split_ranks(factors: Factors) -> list[int]:
    return [len(factors[part]) for part in ("lokr_w1_b", "lokr_w2_b") if part in factors]


def changed_shape(factors: Factors) -> tuple[int, int]:
    """Of the weight that these factors change, with a convolution's kernel counted among the inputs."""
    if "lora_A" in factors:
        return len(factors["lora_B"]), factors["lora_A"][0].numel()
    w1, w2 = kronecker_factors(factors)
    return len(w1) * len(w2), w1.shape[1] * w2.shape[1]


@dataclass
class AdapterWeights:
    """LoRA's scale is multiplied into lora_B. LoKr's follows from the shape, as `lokr_scale` says."""

    shape: dict[str, Any]  # adapter_type and that type's options, under TrainConfig's names
    modules: dict[str, Factors]
    about: dict[str, Any] = field(default_factory=dict)  # how it was trained, if we trained it

    def lokr_scale(self, factors: Factors) -> float:
        return self.shape["lokr_linear_alpha"] / self.shape["lokr_linear_dim"] if split_ranks(factors) else 1.0

    def change(self, module: str, weight: Tensor) -> Tensor:
        """W' - W for this module's weight W, in fp32."""
        factors = {part: tensor.to(weight.device) for part, tensor in self.modules[module].items()}
        if "lora_A" in factors:
            change = factors["lora_B"].flatten(1) @ factors["lora_A"].flatten(1)
        else:
            change = self.lokr_scale(factors) * torch.kron(*kronecker_factors(factors))
        if "dora_scale" in factors:
            rows = weight.flatten(1) + change
            change = rows * (factors["dora_scale"].view(-1, 1) / row_norms(rows)[:, None]) - weight.flatten(1)
        return change.view_as(weight)


def row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1) + torch.finfo(torch.float32).eps  # the epsilon is LyCORIS's


def write_adapter(folder: Path, adapter: AdapterWeights) -> None:
    if not all(tensor.isfinite().all() for factors in adapter.modules.values() for tensor in factors.values()):
        raise RunError("the adapter holds NaN or infinity and was not saved; resume with a lower --lr")
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {ABOUT_KEY: json.dumps({"format_version": ABOUT_VERSION, **adapter.about})}
    parts = [(name, part, tensor) for name, factors in adapter.modules.items() for part, tensor in factors.items()]
    if adapter.shape["adapter_type"] != "lokr":
        tensors = {}
        for name, part, tensor in parts:
            if part == "dora_scale":
                tensors[f"{PEFT_STEM}{name}.lora_magnitude_vector"] = tensor.flatten()
            else:
                tensors[f"{PEFT_STEM}{name}.{part}.weight"] = tensor
        write_tensors(folder / LORA_FILE, tensors, metadata | {"format": "pt"})
        rank = adapter.shape["rank"]
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(adapter.modules)}
        if adapter.shape["adapter_type"] == "dora":
            config["use_dora"] = True
        write_json(folder / LORA_CONFIG, config)
        return
    config = {name.removeprefix("lokr_"): adapter.shape[name] for name in ADAPTER_SHAPE["lokr"]}
    config |= dict.fromkeys(("use_tucker", "use_scalar", "bypass_mode", "rs_lora"), False)
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in adapter.modules})
    for name, factors in adapter.modules.items():
        parts.append((name, "alpha", torch.tensor(adapter.lokr_scale(factors) * adapter.shape["lokr_linear_dim"])))
    tensors = {f"lycoris_{name.replace('.', '_')}.{part}": tensor for name, part, tensor in parts}
    metadata |= {"algo": "lokr", "format": "lycoris", "lokr_config": json.dumps(config)}
    write_tensors(folder / LOKR_FILE, tensors, metadata)


def find_adapter(path: Path) -> Path:
    if path.is_file():
        return path.with_name(LORA_FILE) if path.name == LORA_CONFIG else path
    for folder in (path, path / "adapter", path / "final", path / "final" / "adapter"):
        found = [folder / name for name in (LORA_FILE, LOKR_FILE) if (folder / name).is_file()]
        found = found or [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(".")]
        if len(found) > 1:
            raise InputError(f"{folder} holds {listing(file.name for file in found)}; name the file that you mean")
        if found:
            return found[0]
    raise InputError(f"{path} is not an adapter; name a .safetensors file, or the folder that holds one")


def dotted(module: str) -> str:
    """LyCORIS and ComfyUI write module paths with underscores."""
    module = re.sub(r"^layers_(\d+)_(self_attn|cross_attn|mlp)_", r"layers.\1.\2.", module)
    return re.sub(r"^(time_embed_r|time_embed(?!_r)|proj_in)_", r"\1.", module)


def read_adapter(location: str | os.PathLike[str]) -> AdapterWeights:
    path = find_adapter(Path(location).expanduser())
    keys: dict[tuple[str, str], str] = {}
    file = TensorFile(path)
    for key in (names := list(file.tensors)):  # the names first, since this may be a whole model
        if match := KEY.fullmatch(key):
            part = PART_NAMES.get(match["part"], match["part"])
            keys.setdefault((dotted(match["module"]), part), key)
    if (unknown := sorted(set(names) - set(keys.values()))) or not keys:
        raise InputError(f"{path} has keys that fit no LoRA or LoKr ({listing(unknown) or 'it is empty'}); use another")
    tensors, metadata = file.read_all(), file.metadata
    modules: dict[str, Factors] = defaultdict(dict)
    for (module, part), key in keys.items():
        modules[module][part] = tensors[key].float()
    # A whole LoKr's alpha is unused, and at times too large for fp16.
    unused = {
        key for (name, part), key in keys.items() if part == "alpha" and {"lokr_w1", "lokr_w2"} <= modules[name].keys()
    }
    if bad := [key for key, tensor in tensors.items() if key not in unused and not tensor.float().isfinite().all()]:
        raise InputError(f"{path} holds NaN or infinity in {listing(bad)}; its run diverged, so take an earlier save")
    try:
        about = dict(json.loads(metadata.get(ABOUT_KEY, "{}")))
        if any("lora_A" in factors for factors in modules.values()):
            config = lora_config_of(path)
            if not (config or about) and names[0].startswith(PEFT_STEM) and "alpha" not in {part for _, part in keys}:
                warn(f"{path} has no {LORA_CONFIG} beside it, so its alpha is unknown; the scale is 1, as in ComfyUI")
            return AdapterWeights(*read_lora(modules, config, about), about)
        return AdapterWeights(*read_lokr(path, modules, json.loads(metadata.get("lokr_config", "{}"))), about)
    except (ValueError, TypeError, RuntimeError, IndexError, AttributeError, ZeroDivisionError, re.error) as error:
        raise InputError(f"{path} is not a usable adapter: {error}; export it again as a plain LoRA or LoKr") from error


def lora_config_of(path: Path) -> dict[str, Any]:
    """People rename the weights for ComfyUI, so the config also belongs to a folder's only safetensors file."""
    belongs = path.name == LORA_FILE or list(path.parent.glob("[!.]*.safetensors")) == [path]
    return read_json(beside) if belongs and (beside := path.with_name(LORA_CONFIG)).exists() else {}


def read_lora(
    modules: dict[str, Factors], config: dict[str, Any], about: dict[str, Any]
) -> tuple[dict, dict[str, Factors]]:
    rank, scale = max(len(factors.get("lora_A", ())) for factors in modules.values()), 1.0
    for name, factors in modules.items():
        parts = factors.keys() - {"alpha", "dora_scale"}
        if parts != {"lora_A", "lora_B"} or factors["lora_B"].shape[1] != len(factors["lora_A"]):
            raise ValueError(f"{name} has {listing(factors)}, not a matching lora_A and lora_B")
        down, up, scale = factors["lora_A"], factors["lora_B"], 1.0
        if "alpha" in factors:
            scale = float(factors["alpha"]) / len(down)
        elif config:
            patterns = (config.get("alpha_pattern") or {}).items()
            alpha = next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), None)
            alpha = config.get("lora_alpha", 8) if alpha is None else alpha  # 8 is PEFT's default
            scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
        spare = rank - len(down)  # zeros up to the largest rank change nothing, and one rank suits every loader
        modules[name] = {
            "lora_A": torch.cat([down, down.new_zeros(spare, *down.shape[1:])]),
            "lora_B": torch.cat([up * scale, up.new_zeros(len(up), spare, *up.shape[2:])], 1),
        }
        if "dora_scale" in factors:
            modules[name]["dora_scale"] = factors["dora_scale"].view(len(up), 1)
    kind = "dora" if any("dora_scale" in factors for factors in modules.values()) else "lora"
    alpha = checked("alpha", about.get("settings", {}).get("alpha", abs(scale) * rank))
    return {"adapter_type": kind, "rank": rank, "alpha": alpha}, dict(modules)


def read_lokr(path: Path, modules: dict[str, Factors], config: dict[str, Any]) -> tuple[dict, dict[str, Factors]]:
    shape = {name: config.get(name.removeprefix("lokr_"), OPTIONS[name].default) for name in ADAPTER_SHAPE["lokr"]}
    shape = {"adapter_type": "lokr", **{name: checked(name, value) for name, value in shape.items()}}
    adapter, targets = AdapterWeights(shape, {}), tuple(config.get("target_modules") or ())
    disputed = []
    for name, factors in modules.items():
        alpha = factors.pop("alpha", None)
        last = factors.get("lokr_w2", factors.get("lokr_w2_b"))
        if targets and not name.endswith(targets) and last is not None and not last.any():
            continue  # the official trainer stores every module, the untrained ones at zero
        if not LOKR_PARTS.fullmatch(" ".join(sorted(factors))):
            raise ValueError(f"{name} has {listing(factors)}, not the two factors of a LoKr")
        rows, _ = changed_shape(factors)
        if "dora_scale" in factors and factors["dora_scale"].flatten(1).shape != (rows, 1):
            raise ValueError(f"the dora_scale of {name} is not one value for each output")
        ranks = split_ranks(factors)
        own_scale = float(alpha) / ranks[-1] if ranks and alpha is not None else 1.0
        if (
            not config
            or (config.get("rs_lora") and alpha is not None)
            or any(rank != shape["lokr_linear_dim"] for rank in ranks)
        ):
            first = "lokr_w1" if "lokr_w1" in factors else "lokr_w1_a"
            factors[first] = factors[first] * (own_scale / adapter.lokr_scale(factors))
        elif alpha is not None and not math.isclose(own_scale, adapter.lokr_scale(factors), rel_tol=0.01):
            disputed.append(name)
        adapter.modules[name] = factors
    if not adapter.modules:
        raise ValueError("none of its target modules is in it")
    if disputed:
        warn(f"{path}: its alpha tensors and its lokr_config give different scales; following the official loader's")
    shape["lokr_weight_decompose"] = any("dora_scale" in factors for factors in adapter.modules.values())
    return shape, adapter.modules


def match_modules(adapter: AdapterWeights, shapes: dict[str, tuple[int, ...]], origin: object) -> dict[str, str]:
    """Each of the adapter's modules, with its name among a model's weight shapes. All must be there and fit."""
    names = {name.replace(".", "_"): name for name in shapes}
    found = {module: names.get(module.replace(".", "_"), "") for module in adapter.modules}
    remedy = "It was made for another size of model: a 2B adapter does not fit XL, nor the reverse. Use its own base."
    for module, name in found.items():
        ours = changed_shape(adapter.modules[module])
        if name and ours != (shapes[name][0], math.prod(shapes[name][1:])):
            raise InputError(f"{origin} changes {name} as {list(ours)}, but here it is {list(shapes[name])}. {remedy}")
    if lacking := [module for module, name in found.items() if not name]:
        raise InputError(f"{origin} changes {listing(lacking)}, which this model lacks. {remedy}")
    return found


def add_change(adapter: AdapterWeights, module: str, strength: float, layer: Any, inputs: tuple, out: Tensor) -> Tensor:
    factors = adapter.modules[module]
    if factors.keys() == {"lora_A", "lora_B"} and isinstance(layer, nn.Linear):
        down, up = (factors[part].to(inputs[0].dtype) for part in ("lora_A", "lora_B"))
        return out + F.linear(strength * F.linear(inputs[0], down), up)
    with torch.autocast(out.device.type, enabled=False):
        change = (strength * adapter.change(module, weight_in_fp32(layer))).to(inputs[0].dtype)
    if isinstance(layer, nn.Conv1d):
        return out + F.conv1d(inputs[0], change, stride=layer.stride)
    return out + F.linear(inputs[0], change)


def load_adapter(decoder: AnyModule, path: str | os.PathLike[str], strength: float = 1.0) -> AnyModule:
    """Applies any LoRA or LoKr to the decoder, for inference, and returns the decoder.

    The change is added to each layer's output. Added to a bf16 weight, much of it would be rounded away.
    """
    if not math.isfinite(strength):
        raise InputError(f"the strength cannot be {strength}; give a number such as 1.0")
    adapter = read_adapter(path)
    layers = {name: layer for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d)}
    shapes = {name: tuple(layer.weight.shape) for name, layer in layers.items()}
    for module, name in match_modules(adapter, shapes, path).items():
        device = layers[name].weight.device
        adapter.modules[module] = {part: tensor.to(device) for part, tensor in adapter.modules[module].items()}
        layers[name].register_forward_hook(partial(add_change, adapter, module, strength))
    return decoder.eval()


def has_loaded_adapter(decoder: nn.Module) -> bool:
    hooks = [hook for layer in decoder.modules() for hook in layer._forward_hooks.values()]
    return any(getattr(hook, "func", None) is add_change for hook in hooks)


def layer_number(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"(?:^|\.)layers\.(\d+)\.", name)) else None


def loader_warnings(shape: dict[str, Any], modules: list[str]) -> list[str]:
    if shape.get("lokr_weight_decompose") or shape["adapter_type"] == "dora":
        return ["ComfyUI is reported to normalise weight decomposition differently, so this may sound different there"]
    if shape["adapter_type"] == "lora" and not any(name.endswith(("q_proj", "k_proj")) for name in modules):
        return ["diffusers silently applies nothing from a LoRA without q_proj or k_proj; the other loaders are fine"]
    return []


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


def rebuildable(adapter: AdapterWeights) -> AdapterWeights:
    """The same change, under a shape from which LyCORIS builds exactly these factors, as the official loader needs."""
    if adapter.shape["adapter_type"] != "lokr":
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


def weight_in_fp32(layer: nn.Linear | nn.Conv1d) -> Tensor:
    """An int8 layer has a scale for each row."""
    weight = layer.weight.detach().float()
    row_scales = getattr(layer, "row_scales", None)
    return weight if row_scales is None else weight * row_scales


ADAPTER_FILES = [LORA_FILE, LORA_CONFIG, LOKR_FILE]
