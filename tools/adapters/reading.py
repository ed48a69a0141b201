"""Reading anyone's adapter."""

import base64
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from ...checkpoint import ABOUT_KEY, CONVOLUTION, TRIGGER_KEY, AdapterMetadata, AdapterWeights, Factors, read_metadata
from ...injection import changed_shape
from ...run_folder import find_adapter
from ...runtime import InputError, listing
from ...settings import ADAPTER_SHAPE, OPTIONS
from . import foreign
from .foreign import AdapterFile, StoredModule
from .rebuilding import rebuildable

COMFYUI_KEY = "acestep_lora_comfyui"  # in the metadata of a file that was rescaled for ComfyUI


def read_adapter(location: str | os.PathLike[str]) -> AdapterWeights:
    """Anyone's LoRA, DoRA or LoKr, as the library that wrote it would apply it."""
    file = foreign.open_adapter_file(find_adapter(Path(os.path.expanduser(location))))
    try:
        about = read_metadata(file, ABOUT_KEY)
        trigger = file.metadata.get(TRIGGER_KEY) or file.metadata.get("hot_step_trigger")
        if trigger and "triggers" not in about:
            about.setdefault("trigger", trigger)
        lokr_config = foreign.lokr_config_of(file)
        modules = foreign.read_modules(file, ABOUT_KEY in file.metadata, lokr_config)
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
    if diverged := adapter.not_finite():
        raise InputError(f"{file.path} holds NaN or infinity in {listing(diverged)}; take an earlier save of its run")
    return adapter


def read_initial_adapter(location: str | os.PathLike[str]) -> AdapterWeights:
    """In a shape that can be trained on."""
    return rebuildable(read_adapter(location))


def lora_from(stored_modules: dict[str, StoredModule], about: AdapterMetadata) -> AdapterWeights:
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


def lokr_from(
    stored_modules: dict[str, StoredModule], about: AdapterMetadata, config: dict[str, Any]
) -> AdapterWeights:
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
        trained = safetensors.torch.load(base64.b64decode(read_metadata(file, COMFYUI_KEY)["trained_dora_scales"]))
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
