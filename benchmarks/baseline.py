"""The official recipe, from stock parts: diffusers' transformer, PEFT or LyCORIS, and all 769 condition rows."""

import contextlib
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acestep_lora.decoder import ModelConfig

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


def step_seconds(
    config: ModelConfig,
    song_file: Path,
    adapter_type: str,
    checkpointing: bool,
    steps: int,
    device: torch.device,
    dtype: torch.dtype,
) -> list[float]:
    model, weights = adapted_transformer(config, adapter_type, device, dtype)
    if checkpointing:
        model.enable_gradient_checkpointing()
    model.train()
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=device.type == "cuda")
    scaler, seconds = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16), []
    for _ in range(steps):
        started = time.perf_counter()
        song = torch.load(song_file, weights_only=True)
        keys = ("target_latents", "context_latents", "encoder_hidden_states")
        clean, context, condition = (song[key][None].to(device, dtype) for key in keys)
        noise, t = torch.randn_like(clean), torch.full([1], 0.75, device=device, dtype=dtype)
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else contextlib.nullcontext():
            velocity = model(torch.lerp(clean, noise, t), t, t, condition, context)[0]
            loss = nn.functional.mse_loss(velocity.float(), (noise - clean).float())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - started)
    return seconds
