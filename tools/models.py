"""Finding and loading models: the trainer's way, with ComfyUI's single files too, and other formats named."""

import os
import re
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from .. import decoder
from ..acestep_lora import find_hooks
from ..decoder import INDEX_FILE, WEIGHTS_FILE, ModelConfig, local_model_path, set_frozen, stored_weights
from ..runtime import InputError, inline, listing, say
from .tensor_file import TensorFile

COMFY_PREFIX = "model.diffusion_model."


class Source(decoder.Source):
    """Also one safetensors file, and always read by offset."""

    @property
    def is_single_file(self) -> bool:
        return not self.repository and self.path.is_file()

    def open(self, shard: str) -> TensorFile:
        return TensorFile(self.path if self.is_single_file else self.file(shard), COMFY_PREFIX)

    @cached_property
    def index(self) -> dict[str, str]:
        if self.is_single_file:
            return dict.fromkeys(self.open(self.path.name).tensors, self.path.name)
        return super().index

    @cached_property
    def config(self) -> ModelConfig:
        return config_from_shapes(self.path) if self.is_single_file else super().config


def config_from_shapes(path: Path) -> ModelConfig:
    shapes = {key: stored.shape for key, stored in TensorFile(path, COMFY_PREFIX).tensors.items()}
    try:
        width, condition_width = shapes["decoder.condition_embedder.weight"]
        (head_dim,) = shapes["decoder.layers.0.self_attn.q_norm.weight"]
        return ModelConfig(
            hidden_size=width,
            intermediate_size=shapes["decoder.layers.0.mlp.up_proj.weight"][0],
            num_hidden_layers=len({key.split(".")[2] for key in shapes if key.startswith("decoder.layers.")}),
            num_attention_heads=shapes["decoder.layers.0.self_attn.q_proj.weight"][0] // head_dim,
            num_key_value_heads=shapes["decoder.layers.0.self_attn.k_proj.weight"][0] // head_dim,
            head_dim=head_dim,
            encoder_hidden_size=None if condition_width == width else condition_width,
            is_turbo="turbo" in path.name.lower(),
        )
    except KeyError as error:
        raise InputError(f"{path} lacks {error.args[0]}; give --model a whole ACE-Step 1.5 model") from error


def refuse_other_formats(path: Path) -> None:
    """Names what people give as a model, and is none that we can load."""
    remedy = "give a variant such as turbo, an official acestep-v15-* folder, or a ComfyUI safetensors file"
    names = [path.name] if path.is_file() else os.listdir(path)
    if WEIGHTS_FILE in names or INDEX_FILE in names:
        return
    configs = [*path.glob("acestep-v15-*/config.json"), *path.glob("checkpoints/acestep-v15-*/config.json")]
    if configs:
        inside = sorted(str(config.parent.relative_to(path)) for config in configs)
        raise InputError(f"{path} is a folder of an official install; name a model inside it: {listing(inside)}")
    if any(name.startswith(("model_index.json", "diffusion_pytorch_model")) for name in names):
        raise InputError(f"{path} is in diffusers' format; {remedy}")
    if gguf_files := [name for name in names if name.lower().endswith(".gguf")]:
        raise InputError(f"{path}: {gguf_files[0]} is a GGUF file, which is quantised for inference; {remedy}")


def find_model(model: str, checkpoint_dir: str | None = None) -> Source:
    if path := local_model_path(model):
        is_official_weights = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path.name)
        if is_official_weights and path.with_name("config.json").is_file():
            path = path.parent
        refuse_other_formats(path)
        return Source(path.resolve().name, path)
    found = decoder.find_model(model, checkpoint_dir)
    return Source(found.name, found.path, found.repository)


def find_model_to_train(model: str, checkpoint_dir: str | None = None) -> Source:
    source = find_model(model, checkpoint_dir)
    if source.is_single_file:
        kind, flags = (
            ("turbo", "continuous --cfg-ratio 0.15")
            if source.config.is_turbo
            else ("base or sft", "discrete --cfg-ratio 0")
        )
        say(f"{inline(source.name)} has no config. By its name it is {kind}; if not, add --timestep-mode {flags}")
    return source


def fill(module: nn.Module, source: Source, prefix: str, device: torch.device, dtype: torch.dtype) -> None:
    """Loads a module that was built on the meta device."""
    for name, stored in stored_weights(module, source, prefix):
        set_frozen(module, name, stored.to(device, dtype))
    module.eval()


def use_fast_kernels(module: nn.Module) -> None:
    """Those of speed/, if it is there."""
    find_hooks().use_fast_kernels(module)
