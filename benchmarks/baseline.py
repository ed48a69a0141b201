"""The official recipe, from stock parts: diffusers' transformer, PEFT or LyCORIS, and all 769 condition rows."""

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from acestep_lora.decoder import ModelConfig
from acestep_lora.runtime import DTYPES
from acestep_lora.tools.models import find_model
from acestep_lora.tools.peak_memory import peak_memory

from .common import SONGS_AN_UPDATE

TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def adapted_transformer(
    config: ModelConfig, adapter_type: str, device: torch.device, dtype: torch.dtype
) -> tuple[Any, list]:
    import diffusers

    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    # Built in its own dtype, because an fp32 copy on the way would count towards its peak memory.
    torch.set_default_dtype(dtype)
    with device:
        model: Any = diffusers.AceStepTransformer1DModel(**{name: getattr(config, name) for name in sizes})
    torch.set_default_dtype(torch.float32)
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


def read_batches(tensor_dir: Path, batch_size: int, frames: int | None) -> list[list[Tensor]]:
    """The latents, context and condition of one update's songs, which lie evenly over the folder's lengths."""
    files = sorted(tensor_dir.glob("*.pt"))
    chosen = [files[(len(files) - 1) * number // (SONGS_AN_UPDATE - 1)] for number in range(SONGS_AN_UPDATE)]
    songs = []
    for file in chosen:
        song = torch.load(file, weights_only=True)
        songs.append([song["target_latents"][:frames], song["context_latents"][:frames], song["encoder_hidden_states"]])
    return [default_collate(songs[start : start + batch_size]) for start in range(0, len(songs), batch_size)]


def update_seconds(
    config: ModelConfig,
    batches: list[list[Tensor]],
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
    batches = [[tensor.to(device, dtype) for tensor in batch] for batch in batches]
    t = torch.full([len(batches[0][0])], 0.75, device=device, dtype=dtype)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    seconds = []
    for _ in range(updates):
        started = time.perf_counter()
        for clean, context, condition in batches:
            noise = torch.randn_like(clean)
            with torch.autocast(device.type, dtype) if dtype != torch.float32 else contextlib.nullcontext():
                velocity = model(torch.lerp(clean, noise, t[:, None, None]), t, t, condition, context)[0]
                loss = nn.functional.mse_loss(velocity.float(), (noise - clean).float())
            scaler.scale(loss / len(batches)).backward()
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
    model, tensor_dir, adapter_type, batch_size, chunk_frames, updates, device_name, precision = sys.argv[1:]
    device = torch.device(device_name)
    batches = read_batches(Path(tensor_dir), int(batch_size), int(chunk_frames) or None)
    seconds = update_seconds(find_model(model).config, batches, adapter_type, int(updates), device, DTYPES[precision])
    print(json.dumps({"seconds": seconds, "gib": None if device.type == "cpu" else peak_memory(device) / 2**30}))


if __name__ == "__main__":
    main()
