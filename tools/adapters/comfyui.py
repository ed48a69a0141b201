"""One named file that is right by ComfyUI's rules."""

import base64
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ...checkpoint import (
    FORMAT_VERSION,
    PEFT_STEM,
    AdapterWeights,
    atomic_write,
    lycoris_tensors,
    peft_tensors,
    safetensors_metadata,
    write_tensors,
)
from ...decoder import empty_decoder
from ...injection import factor_product, match_modules, row_norms
from ..models import Source
from .facts import adaptable_shapes
from .reading import COMFYUI_KEY


def base_weights(adapter: AdapterWeights, source: Source, origin: Path) -> Iterator[tuple[str, Tensor]]:
    """Each module that has weight decomposition, with the model's weight W for it. They are read one at a time."""
    shapes = adaptable_shapes(empty_decoder(source.config))
    layers = match_modules(adapter, shapes, origin)
    modules = {f"decoder.{layers[name]}.weight": name for name in layers if "dora_scale" in adapter.modules[name]}
    stored = source.tensors({key: shapes[layers[name]] for key, name in modules.items()})
    return ((modules[key], weight) for key, weight in stored)


def comfyui_lengths(adapter: AdapterWeights, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Each module's dora_scale for ComfyUI, which divides by the norm of W's rows and not of the adapted rows."""
    lengths = {}
    for name, stored in weights:
        trained = adapter.modules[name]["dora_scale"]
        weight = stored.detach().cpu().float().flatten(1)
        adapted = weight + adapter.scale(name) * factor_product(adapter.modules[name])
        lengths[name] = trained * (row_norms(weight) / row_norms(adapted)).view_as(trained)
    return lengths


def comfyui_tensors(adapter: AdapterWeights, lengths: dict[str, Tensor]) -> dict[str, Tensor]:
    modules = {name: dict(factors) for name, factors in adapter.modules.items()}
    if adapter.is_lokr:
        for name, factors in modules.items():
            if name in lengths:
                factors["dora_scale"] = lengths[name]
            if "lokr_w2" in factors:
                # As a matrix, the convolution's factor leaves no doubt about how its axes pair with the first one's.
                factors["lokr_w2"] = factors["lokr_w2"].flatten(1)
        return lycoris_tensors(AdapterWeights(adapter.shape, modules))
    for factors in modules.values():
        factors.pop("dora_scale", None)  # ComfyUI does not know PEFT's name for it
    tensors = peft_tensors(AdapterWeights(adapter.shape, modules))
    return tensors | {f"{PEFT_STEM}{name}.dora_scale": tensor for name, tensor in lengths.items()}


def comfyui_metadata(adapter: AdapterWeights) -> dict[str, str]:
    metadata = safetensors_metadata(adapter)
    if not adapter.is_decomposed:
        return metadata
    # The trained values travel in the metadata, since ComfyUI complains of every tensor that it does not know.
    trained = {name: factors["dora_scale"] for name, factors in adapter.modules.items() if "dora_scale" in factors}
    encoded = base64.b64encode(safetensors.torch.save(trained)).decode()
    metadata[COMFYUI_KEY] = json.dumps({"format_version": FORMAT_VERSION, "trained_dora_scales": encoded})
    if adapter.is_lokr:
        # Earlier versions of ours would apply the rescaled values by the usual rule. They refuse this setting.
        config = json.loads(metadata["lokr_config"])
        metadata["lokr_config"] = json.dumps(config | {"weight_decompose": "rescaled for ComfyUI"})
    return metadata


def write_for_comfyui(file: Path, adapter: AdapterWeights, weights: Iterable[tuple[str, Tensor]]) -> None:
    """weights: as `base_weights` gives them. Without weight decomposition there are none."""
    tensors = comfyui_tensors(adapter, comfyui_lengths(adapter, weights))
    with atomic_write(file) as draft:
        write_tensors(draft, tensors, comfyui_metadata(adapter))
