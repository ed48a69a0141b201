"""The official recipe, from stock parts: diffusers' transformer, PEFT or LyCORIS, and all 769 condition rows."""

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acestep_lora.base_model import find_model
from acestep_lora.decoder import ModelConfig
from acestep_lora.device import DTYPES, peak_memory

TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def adapted_transformer(
    config: ModelConfig, adapter_type: str, device: torch.device, dtype: torch.dtype
) -> tuple[Any, list]:
    import diffusers

    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    with device:
        model: Any = diffusers.AceStepTransformer1DModel(**{name: getattr(config, name) for name in sizes})
    nn.Module.to(model, dtype).requires_grad_(False)
    if adapter_type == "lora":
        from peft import LoraConfig, get_peft_model

        get_peft_model(model, LoraConfig(r=64, lora_alpha=128, lora_dropout=0.1, target_modules=TARGETS))
        return model, [weight for weight in model.parameters() if weight.requires_grad]
    from lycoris.modules.lokr import LokrModule

    weights = []
    for name, layer in list(model.named_modules()):
        if name.endswith(tuple(TARGETS)):
            lokr = LokrModule(name.replace(".", "_"), layer, lora_dim=64, alpha=128).to(device)
            lokr.apply_to()
            weights += list(lokr.parameters())
    return model, weights


def update_seconds(
    config: ModelConfig,
    song_files: list[Path],
    adapter_type: str,
    updates: int,
    device: torch.device,
    dtype: torch.dtype,
) -> list[float]:
    """As it ships, with every layer checkpointed. The songs are on the device before the clock starts."""
    model, weights = adapted_transformer(config, adapter_type, device, dtype)
    model.enable_gradient_checkpointing()
    model.train()
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=device.type == "cuda")
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    keys = ("target_latents", "context_latents", "encoder_hidden_states")
    songs = [[torch.load(file, weights_only=True)[key][None].to(device, dtype) for key in keys] for file in song_files]
    t = torch.full([1], 0.75, device=device, dtype=dtype)
    seconds = []
    for _ in range(updates):
        started = time.perf_counter()
        for clean, context, condition in songs:
            noise = torch.randn_like(clean)
            with torch.autocast(device.type, dtype) if dtype != torch.float32 else contextlib.nullcontext():
                velocity = model(torch.lerp(clean, noise, t), t, t, condition, context)[0]
                loss = nn.functional.mse_loss(velocity.float(), (noise - clean).float())
            scaler.scale(loss / len(songs)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    """benchmarks.speed runs this in a process of its own."""
    model, tensor_dir, adapter_type, updates, device_name, precision = sys.argv[1:]
    device = torch.device(device_name)
    song_files = sorted(Path(tensor_dir).glob("*.pt"))
    seconds = update_seconds(
        find_model(model).config, song_files, adapter_type, int(updates), device, DTYPES[precision]
    )
    print(json.dumps({"seconds": seconds, "gib": None if device.type == "cpu" else peak_memory(device) / 2**30}))


if __name__ == "__main__":
    main()
