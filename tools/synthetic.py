"""Models with random weights in the published layout, and songs without music, for the demo, tests and benchmarks."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..decoder import LATENT_CHANNELS, Decoder, ModelConfig
from ..files import write_json, write_tensors
from ..weights import INDEX_FILE, NULL_CONDITION, WEIGHTS_FILE
from .encoder import ConditionEncoder, context_for

REAL_2B: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 128,
    "text_hidden_dim": 1024,
    "num_lyric_encoder_hidden_layers": 8,
    "num_timbre_encoder_hidden_layers": 4,
    "is_turbo": True,
}
REAL_XL = REAL_2B | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "encoder_hidden_size": 2048,
    "encoder_intermediate_size": 6144,
    "encoder_num_attention_heads": 16,
    "encoder_num_key_value_heads": 8,
}
SMALL = REAL_2B | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "text_hidden_dim": 32,
    "num_lyric_encoder_hidden_layers": 2,
    "num_timbre_encoder_hidden_layers": 2,
}
CAPTIONS = ("warm piano", "slow drums", "bright synth", "soft choir", "muted trumpet", "tape-worn guitar")


def random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Scaled so that activations stay near 1 and every part of the model has a say in its output."""
    values = torch.randn(shape, generator=generator)
    if "norm" in name:
        return 1 + 0.1 * values
    if not name.endswith("weight"):
        return values * (0.3 if len(shape) > 1 else 0.02)
    return values.div_(math.sqrt(shape[0] if "proj_out" in name else math.prod(shape[1:])))


def write_model(folder: Path, fields: dict[str, Any], shards: int = 1, seed: int = 0) -> Path:
    """One bf16 file, as 2B is published, or fp32 shards, as XL is. The audio tokenizer is left out: nothing reads it."""
    config = ModelConfig(
        **{one.name: fields[one.name] for one in dataclasses.fields(ModelConfig) if one.name in fields}
    )
    with torch.device("meta"):
        parts = {"decoder": Decoder(config), "encoder": ConditionEncoder(config, fields)}
    shapes = {f"{part}.{name}": weight.shape for part in parts for name, weight in parts[part].named_parameters()}
    shapes[NULL_CONDITION] = torch.Size([1, 1, config.condition_width])
    generator, names, index = torch.Generator().manual_seed(seed), sorted(shapes), {}
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        file = f"model-{shard + 1:05d}-of-{shards:05d}.safetensors" if shards > 1 else WEIGHTS_FILE
        share = names[len(names) * shard // shards : len(names) * (shard + 1) // shards]
        dtype = torch.float32 if shards > 1 else torch.bfloat16
        write_tensors(
            folder / file,
            {name: random_weight(name, shapes[name], generator).to(dtype) for name in share},
            {"format": "pt"},
        )
        index |= dict.fromkeys(share, file)
    if shards > 1:
        write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": index})
    torch.save(0.1 * torch.randn(1, LATENT_CHANNELS, 15000, generator=generator), folder / "silence_latent.pt")
    write_json(folder / "config.json", fields)
    return folder


def write_songs(folder: Path, frames: list[int], condition_width: int, rows: int = 12, seed: int = 0) -> Path:
    """Laid out as the official preprocessor does. The songs share a style: a mean and a few slowly moving patterns."""
    generator = torch.Generator().manual_seed(seed)
    mean, patterns = (
        torch.randn(LATENT_CHANNELS, generator=generator),
        torch.randn(4, LATENT_CHANNELS, generator=generator),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for number, length in enumerate(frames):
        speeds, phases = torch.rand(2, 4, generator=generator)
        waves = torch.sin(torch.arange(length)[:, None] * (0.05 + 0.3 * speeds) + 2 * math.pi * phases)
        latents = 0.7 * mean + 0.4 * waves @ patterns + 0.2 * torch.randn(length, LATENT_CHANNELS, generator=generator)
        song = {
            "target_latents": latents.bfloat16(),
            "attention_mask": torch.ones(length),
            "encoder_hidden_states": torch.randn(769, condition_width, generator=generator).bfloat16(),
            "encoder_attention_mask": torch.arange(769) < rows + number % 3,
            "context_latents": context_for(torch.zeros(1, LATENT_CHANNELS), length).bfloat16(),
            "metadata": {"caption": f"demo style, {CAPTIONS[number % len(CAPTIONS)]}", "lyrics": "[Instrumental]"},
        }
        torch.save(song, folder / f"song_{number:04d}.pt")
    return folder
