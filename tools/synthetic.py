"""Models with random weights in the published layout, and songs without music, for the demo, tests and benchmarks."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import write_json, write_tensors
from ..decoder import INDEX_FILE, LATENT_CHANNELS, NULL_CONDITION, SILENCE_FILE, WEIGHTS_FILE, Decoder, ModelConfig
from ..runtime import import_bitsandbytes_offline
from .encoders.encoder import ConditionEncoder, context_for
from .encoders.hints import FRAMES_A_CODE, HintModel
from .encoders.parts import TEXT_ENCODER_FOLDER, VAE_FOLDER
from .encoders.vae import VAE_FILE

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
    "num_attention_pooler_hidden_layers": 2,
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
DEMO_MODEL = "demo_model"  # the folder that `demo` writes. There is no VAE for it, and so no sound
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
    "num_attention_pooler_hidden_layers": 1,
}
REAL_VAE: dict[str, Any] = {
    "encoder_hidden_size": 128,
    "downsampling_ratios": [2, 4, 4, 6, 10],
    "channel_multiples": [1, 2, 4, 8, 16],
    "decoder_channels": 128,
    "decoder_input_channels": 64,
    "sampling_rate": 48000,
}
SMALL_VAE = REAL_VAE | {"channel_multiples": [1] * 5, "decoder_channels": 8}
REAL_QWEN: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151669,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1000000,
}
SMALL_QWEN = REAL_QWEN | {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL_QWEN |= {"head_dim": 8}
CAPTIONS = ("warm piano", "slow drums", "bright synth", "soft choir", "muted trumpet", "tape-worn guitar")


def random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Scaled so that activations stay near 1 and every part of the model has a say in its output."""
    values = torch.randn(shape, generator=generator)
    if "norm" in name:
        return 1 + 0.1 * values
    if not name.endswith("weight"):
        return values * (0.3 if len(shape) > 1 else 0.02)
    return values.div_(math.sqrt(shape[0] if "proj_out" in name else math.prod(shape[1:])))


def config_of(fields: dict[str, Any]) -> ModelConfig:
    return ModelConfig(**{one.name: fields[one.name] for one in dataclasses.fields(ModelConfig) if one.name in fields})


def hint_weights(fields: dict[str, Any], dtype: torch.dtype, seed: int) -> dict[str, Tensor]:
    """From a random stream of their own, so that the other weights do not depend on them."""
    with torch.device("meta"):
        network = HintModel(config_of(fields), fields, torch.empty(0))
    generator = torch.Generator().manual_seed(seed + 1)
    return {name: random_weight(name, one.shape, generator).to(dtype) for name, one in network.named_parameters()}


def write_model(folder: Path, fields: dict[str, Any], shards: int = 1, seed: int = 0) -> Path:
    """One bf16 file, as 2B is published, or fp32 shards, as XL is."""
    config = config_of(fields)
    with torch.device("meta"):
        parts = {"decoder": Decoder(config), "encoder": ConditionEncoder(config, fields)}
    shapes = {f"{part}.{name}": weight.shape for part in parts for name, weight in parts[part].named_parameters()}
    shapes[NULL_CONDITION] = torch.Size([1, 1, config.condition_width])
    generator, names = torch.Generator().manual_seed(seed), sorted(shapes)
    index: dict[str, str] = {}
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        file = f"model-{shard + 1:05d}-of-{shards:05d}.safetensors" if shards > 1 else WEIGHTS_FILE
        share = names[len(names) * shard // shards : len(names) * (shard + 1) // shards]
        dtype = torch.float32 if shards > 1 else torch.bfloat16
        weights = {name: random_weight(name, shapes[name], generator).to(dtype) for name in share}
        if shard == shards - 1:
            weights |= hint_weights(fields, dtype, seed)
        write_tensors(folder / file, weights, {"format": "pt"})
        index |= dict.fromkeys(weights, file)
        del weights  # a shard of XL takes gigabytes
    if shards > 1:
        write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": index})
    torch.save(0.1 * torch.randn(1, LATENT_CHANNELS, 15000, generator=generator), folder / SILENCE_FILE)
    write_json(folder / "config.json", fields)
    return folder


def write_audio_models(install: Path, real_sizes: bool = False) -> None:
    """The VAE and the text encoder, with a tokenizer of single bytes that appends the end token like the real one."""
    import_bitsandbytes_offline()
    from diffusers import AutoencoderOobleck
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import Qwen3Config, Qwen3Model

    vae, qwen = (REAL_VAE, REAL_QWEN) if real_sizes else (SMALL_VAE, SMALL_QWEN)
    with torch.device("meta"), warnings.catch_warnings(action="ignore", category=FutureWarning):
        parts = [(VAE_FOLDER, VAE_FILE, vae, AutoencoderOobleck(**vae))]
        parts += [(TEXT_ENCODER_FOLDER, WEIGHTS_FILE, qwen, Qwen3Model(Qwen3Config(**qwen)))]
    generator = torch.Generator().manual_seed(0)
    for folder, file, config, module in parts:
        write_json(install / folder / "config.json", config)
        weights = {
            name: random_weight(name, one.shape, generator).bfloat16() for name, one in module.named_parameters()
        }
        write_tensors(install / folder / file, weights, {"format": "pt"})
    end, alphabet = "<|endoftext|>", sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer: Any = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([end])
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=[(end, len(alphabet))])
    tokenizer.save(str(install / TEXT_ENCODER_FOLDER / "tokenizer.json"))


def hinted_keys(song: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
    """Rough means of each five frames stand in for hints, and a disturbed condition for the other instruction's."""
    latents = song["target_latents"].float()
    means = torch.cat([group.mean(0).expand_as(group) for group in latents.split(FRAMES_A_CODE)])
    condition = song["encoder_hidden_states"][song["encoder_attention_mask"]].float()
    condition += 0.3 * torch.randn(condition.shape, generator=generator)
    condition = condition[:-1]  # the two instructions differ in length
    return {
        "hinted_context_latents": context_for(means.round(), len(latents)).bfloat16(),
        "hinted_encoder_hidden_states": condition.bfloat16(),
        "hinted_encoder_attention_mask": torch.ones(len(condition), dtype=torch.bool),
    }


def write_songs(
    folder: Path, frames: list[int], condition_width: int, rows: int = 12, seed: int = 0, hints: bool = False
) -> Path:
    """Laid out as the official preprocessor does. The songs share a style: a mean and a few slowly moving patterns."""
    generator = torch.Generator().manual_seed(seed)
    mean, patterns = (
        torch.randn(LATENT_CHANNELS, generator=generator),
        torch.randn(4, LATENT_CHANNELS, generator=generator),
    )
    hint_generator = torch.Generator().manual_seed(seed + 1)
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
        if hints:
            song |= hinted_keys(song, hint_generator)
        torch.save(song, folder / f"song_{number:04d}.pt")
    return folder
