"""What can be told of an adapter without its base model's weights: its size of change, and which base it is for."""

import math
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint import AdapterWeights
from ...decoder import Decoder
from ...injection import changed_shape, kronecker_factors, layer_number, match_modules, weight_change
from ...run_folder import find_adapter, run_dir_for_adapter
from ...runtime import InputError, inline, say
from ...settings import without
from ..history import history_in
from ..models import Source, find_model
from ..synthetic import REAL_2B, REAL_XL, config_of
from ..verdict import planning_of
from .foreign import open_adapter_file
from .reading import read_adapter
from .verdicts import Verdicts


def squared_change(adapter: AdapterWeights, module: str) -> float:
    """|W' - W|², from the factors alone. Weight decomposition needs W, so its rescaling of the rows is left out."""
    factors = adapter.modules[module]
    if "lora_A" in factors:
        down = factors["lora_A"].flatten(1)
        up = factors["lora_B"].flatten(1)
        # Two rank x rank products are far cheaper than the change itself. Rounding can take their sum below zero.
        return max(0.0, float(((up.T @ up) * (down @ down.T)).sum()))
    first, second = kronecker_factors(factors)
    return float(adapter.scale(module) * first.norm() * second.norm()) ** 2


def root_mean_change(adapter: AdapterWeights, modules: list[str]) -> float:
    weights = sum(math.prod(changed_shape(adapter.modules[module])) for module in modules)
    return math.sqrt(sum(squared_change(adapter, module) for module in modules) / weights)


def change_by_layer(adapter: AdapterWeights) -> dict[int, float]:
    layers = defaultdict(list)
    for module in adapter.modules:
        if (number := layer_number(module)) is not None:
            layers[number].append(module)
    return {number: root_mean_change(adapter, layers[number]) for number in sorted(layers)}


def adaptable_shapes(decoder: nn.Module) -> dict[str, tuple[int, ...]]:
    layers = decoder.named_modules()
    return {name: tuple(layer.weight.shape) for name, layer in layers if isinstance(layer, nn.Linear | nn.Conv1d)}


@cache
def published_shapes() -> dict[str, dict[str, tuple[int, ...]]]:
    with torch.device("meta"):
        return {
            "2B": adaptable_shapes(Decoder(config_of(REAL_2B))),
            "XL": adaptable_shapes(Decoder(config_of(REAL_XL))),
        }


def in_first_layer(module: str) -> str:
    """All layers have the same shapes, so the first stands for them."""
    return re.sub(r"^layers\.\d+", "layers.0", module)


def targets_of(adapter: AdapterWeights) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in adapter.modules})


def base_size(adapter: AdapterWeights) -> str:
    for family, shapes in published_shapes().items():
        try:
            match_modules(adapter, shapes, "")
        except InputError:
            continue
        return family
    return "neither 2B nor XL"


def base_model_for(path: Path, adapter: AdapterWeights, model: str | None, checkpoint_dir: str | None) -> Source:
    """The model that was asked for, else the one that the adapter records."""
    if model:
        return find_model(model, checkpoint_dir)
    name = recorded(adapter, "name")
    if not name:
        say(f"{inline(path)} does not record its base model; using turbo (--model chooses another)")
        return find_model("turbo", checkpoint_dir)
    if not checkpoint_dir and (used := model_of_the_run_around(path, name)):
        return find_model(str(used))
    try:
        return find_model(Path(name).name, checkpoint_dir)
    except InputError as error:
        raise InputError(f"{path} was trained on {name}, which was not found; give its path as --model") from error


def model_of_the_run_around(path: Path, name: str) -> Path | None:
    """An adapter holds no paths, but the run folder around it does."""
    history = history_in(run_dir_for_adapter(find_adapter(path)))
    used = Path(str(history.settings.get("model"))) if history else Path()
    return used if used.is_absolute() and used.exists() and used.resolve().name == name else None


def recorded(adapter: AdapterWeights, fact: str) -> str:
    base = adapter.about.get("base_model")
    return str(base.get(fact) or "") if isinstance(base, dict) else ""


def recorded_settings(adapter: AdapterWeights) -> dict[str, Any]:
    settings = adapter.about.get("settings")
    return settings if isinstance(settings, dict) else {}


def hint_ratio_of(adapter: AdapterWeights) -> float:
    ratio = recorded_settings(adapter).get("hint_ratio")
    return ratio if isinstance(ratio, int | float) else 0


def training_facts(adapter: AdapterWeights) -> dict[str, Any] | None:
    """Without the songs' fingerprints that older files hold."""
    return without(adapter.about, ["learned"]) if "settings" in adapter.about else None


def planning_for(path: Path, adapter: AdapterWeights) -> str:
    return " ".join(planning_of(adapter.about, path))


def describe_adapter(path: Path) -> dict[str, Any]:
    file = find_adapter(path)
    adapter = read_adapter(file)
    facts = {"kind": "adapter", "file": str(file), **adapter.shape}
    if not adapter.is_lokr:
        facts["scale"] = adapter.shape["alpha"] / adapter.shape["rank"]
    return facts | {
        "weight_decomposition": adapter.is_decomposed,
        "trigger": adapter.trigger_phrase or None,
        "base_size": base_size(adapter),
        "modules": len(adapter.modules),
        "targets": targets_of(adapter),
        "parameters": sum(tensor.numel() for factors in adapter.modules.values() for tensor in factors.values()),
        "rms_change": root_mean_change(adapter, list(adapter.modules)),
        "rms_change_by_layer": change_by_layer(adapter),
        "training": training_facts(adapter),
        "planner": planning_for(path, adapter),
        "loaders": Verdicts(open_adapter_file(file), adapter).by_loader(),
    }


def module_change(adapter: AdapterWeights, module: str, weight: Tensor) -> Tensor:
    """W' - W for this module's weight W, in fp32."""
    factors = {part: tensor.to(weight.device) for part, tensor in adapter.modules[module].items()}
    return weight_change(factors, adapter.scale(module), weight)
