"""What can be told of an adapter without its base model: its size, its base, and what each loader will do with it."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...base_model import Source, find_model
from ...checkpoint import (
    KEY,
    LOKR_FILE,
    LORA_CONFIG,
    LORA_FILE,
    PEFT_STEM,
    AdapterWeights,
    changed_shape,
    find_adapter,
    is_built_by,
    kronecker_factors,
    layer_number,
    loader_warnings,
    lora_config_of,
    match_modules,
    read_adapter,
)
from ...console import InputError, say, warn
from ...decoder import Decoder
from ...files import TensorFile, read_json
from ...run_folder import CONFIG_FILE
from ..synthetic import REAL_2B, REAL_XL, config_of

RIGHT = "applies it as trained"


def squared_change(adapter: AdapterWeights, module: str) -> float:
    """|W' - W|², from the factors alone. Weight decomposition needs W, so its rescaling of the rows is left out."""
    factors = adapter.modules[module]
    if "lora_A" in factors:
        down, up = factors["lora_A"].flatten(1), factors["lora_B"].flatten(1)
        return max(0.0, float(((up.T @ up) * (down @ down.T)).sum()))
    w1, w2 = kronecker_factors(factors)
    return float(adapter.lokr_scale(factors) * w1.norm() * w2.norm()) ** 2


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


def published_shapes() -> dict[str, dict[str, tuple[int, ...]]]:
    with torch.device("meta"):
        return {
            "2B": adaptable_shapes(Decoder(config_of(REAL_2B))),
            "XL": adaptable_shapes(Decoder(config_of(REAL_XL))),
        }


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
    name = recorded(adapter, "name")
    if model or not name:
        if not model:
            say(f"{path} does not record its base model; using turbo (--model chooses another)")
        return find_model(model or "turbo", checkpoint_dir)
    # An adapter holds no paths, but the run folder around it does.
    for folder in [] if checkpoint_dir else find_adapter(path).parents[:4]:
        if (folder / CONFIG_FILE).is_file():
            used = Path(str(read_json(folder / CONFIG_FILE).get("model")))
            if used.is_absolute() and used.exists() and used.resolve().name == name:
                return find_model(str(used))
    try:
        return find_model(Path(name).name, checkpoint_dir)
    except InputError as error:
        raise InputError(f"{path} was trained on {name}, which was not found; give its path as --model") from error


def recorded(adapter: AdapterWeights, fact: str) -> str:
    base = adapter.about.get("base_model")
    return str(base.get(fact) or "") if isinstance(base, dict) else ""


def check_fingerprint(adapter: AdapterWeights, source: Source, fingerprint: str) -> None:
    if recorded(adapter, "fingerprint") not in ("", fingerprint):
        warn(f"the adapter was trained on {recorded(adapter, 'name') or 'a model'} with other weights than {source}")


def loader_verdicts(file: Path, adapter: AdapterWeights) -> dict[str, str]:
    """For the file as it is, before any converting."""
    stored = TensorFile(file)
    keys, metadata = list(stored.tensors), stored.metadata
    stems = {key[: match.start("module")] for key in keys if (match := KEY.fullmatch(key))}
    if adapter.shape["adapter_type"] != "lokr":
        verdicts = lora_verdicts(file, adapter, keys, stems)
    else:
        verdicts = lokr_verdicts(adapter, json.loads(metadata.get("lokr_config", "{}")), stems)
    if not stems <= {PEFT_STEM, "diffusion_model.decoder.", "lora_unet_decoder_", "lycoris_"}:
        verdicts["ComfyUI"] = "is not known to match these names; run `convert`"
    if verdicts["official"] == RIGHT:
        verdicts["official"] += ", with its INT8 option off"
    return verdicts


def lora_verdicts(file: Path, adapter: AdapterWeights, keys: list[str], stems: set[str]) -> dict[str, str]:
    has_alphas = any(key.endswith(".alpha") for key in keys)
    peft_names = stems == {PEFT_STEM} and not any(re.search(r"\.lora_(down|up)\b", key) for key in keys)
    config = lora_config_of(file)
    verdicts = dict.fromkeys(("official", "ComfyUI", "diffusers"), RIGHT)
    if config and not has_alphas:
        rank = adapter.shape["rank"]
        scale = config.get("lora_alpha", 8) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        if scale != 1 or config.get("alpha_pattern") or config.get("rank_pattern"):
            strength = f"{1 / scale:.3g} times its trained strength" if scale not in (0, 1) else "a wrong strength"
            verdicts["ComfyUI"] = verdicts["diffusers"] = f"silently applies it at {strength}; run `convert`"
    elif peft_names and not (has_alphas or adapter.about):
        verdicts["ComfyUI"] = verdicts["diffusers"] = f"applies it at scale 1; the trained one was in its {LORA_CONFIG}"
    if not config or file.name != LORA_FILE:
        verdicts["official"] = f"cannot load it without {LORA_FILE} and {LORA_CONFIG} in a folder; run `convert`"
    elif not peft_names:
        verdicts["official"] = "reports success and does nothing; run `convert`"
    elif file.with_name(LOKR_FILE).exists():
        verdicts["official"] = f"loads the {LOKR_FILE} beside it instead; move one of them"
    elif "." in file.parent.name:
        verdicts["official"] = "fails on the dot in the folder's name; rename the folder"
    if has_alphas:
        verdicts["diffusers"] = "fails on its alpha tensors; run `convert`"
    elif not peft_names:
        verdicts["diffusers"] = "is not known to match these names; run `convert`"
    elif loader_warnings(adapter.shape, list(adapter.modules)):
        verdicts["diffusers"] = "silently applies nothing, because it has no q_proj or k_proj"
    return verdicts


def lokr_verdicts(adapter: AdapterWeights, config: dict, stems: set[str]) -> dict[str, str]:
    verdicts = {"official": RIGHT, "ComfyUI": RIGHT, "diffusers": "cannot load LoKr"}
    if stems != {"lycoris_"} or not all(is_built_by(adapter.shape, one) for one in adapter.modules.values()):
        verdicts["official"] = "reports success and does nothing; run `convert`"
    elif not config:
        verdicts["official"] = "has to guess its settings, since it has no lokr_config; run `convert`"
    elif risky := [name for name in ("use_scalar", "bypass_mode", "rs_lora") if config.get(name)]:
        verdicts["official"] = f"may apply another change than was trained, because of {risky[0]}; run `convert`"
    if adapter.shape["lokr_weight_decompose"]:
        verdicts["ComfyUI"] = "is reported to normalise weight decomposition differently, so it may sound different"
    return verdicts


def describe_adapter(path: Path) -> dict[str, Any]:
    file = find_adapter(path)
    adapter = read_adapter(file)
    return {
        "kind": "adapter",
        "file": str(file),
        **adapter.shape,
        "base_size": base_size(adapter),
        "modules": len(adapter.modules),
        "targets": sorted({name.rpartition(".")[2] for name in adapter.modules}),
        "parameters": sum(tensor.numel() for factors in adapter.modules.values() for tensor in factors.values()),
        "rms_change": root_mean_change(adapter, list(adapter.modules)),
        "rms_change_by_layer": change_by_layer(adapter),
        "training": adapter.about if "settings" in adapter.about else None,
        "loaders": loader_verdicts(file, adapter),
    }
