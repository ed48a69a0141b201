"""Audio to latents and back, in windows, so that memory does not grow with the song."""

import copy
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...decoder import LATENT_CHANNELS
from ...runtime import InputError, import_bitsandbytes_offline, is_out_of_memory, read_json, say
from ..audio import SAMPLES_A_FRAME
from ..models import Source, fill

VAE_FILE = "diffusion_pytorch_model.safetensors"
WINDOW_FRAMES = 200
SHORTEST_WINDOW_FRAMES = 12
MARGIN_FRAMES = 16  # thrown away on each side; the convolutions reach 10 frames


@functools.cache
def empty_vae(config_json: str) -> Any:
    """It holds no weights. Building it is slow and copying it is quick, and previews load the decoder many times."""
    import_bitsandbytes_offline()
    from diffusers import AutoencoderOobleck

    # weight_norm warns that it is deprecated, and its results can be copied only if they have no gradient.
    with torch.device("meta"), torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return AutoencoderOobleck.from_config(json.loads(config_json))


def load_half(source: Source, half: str, device: torch.device) -> Any:
    """The `encoder` or the `decoder`, in fp32."""
    config = {key: value for key, value in read_json(source.file("config.json")).items() if key[:1] != "_"}
    if config.get("sampling_rate") != 48_000 or config.get("decoder_input_channels") != LATENT_CHANNELS:
        raise InputError(f"{source} is not the VAE of ACE-Step 1.5; point --checkpoint-dir at an official install")
    if device.type == "mps" and not torch.backends.mps.is_macos_or_newer(15, 1):
        say("The VAE runs on the CPU: before macOS 15.1, MPS cannot convolve so many samples")
        device = torch.device("cpu")
    module = copy.deepcopy(getattr(empty_vae(json.dumps(config)), half))
    fill(module, Source(source.name, source.file(VAE_FILE)), f"{half}.", device, torch.float32)
    return module


@torch.no_grad()
def in_windows(network: Callable[[Tensor], Tensor], x: Tensor, steps_in: int, steps_out: int) -> Tensor:
    """x: [channels, time]. A frame is `steps_in` of its time steps, and `steps_out` of the result's."""
    frames = x.shape[1] // steps_in
    window = WINDOW_FRAMES
    parts = []
    start = 0
    while start < frames:
        first = max(0, start - MARGIN_FRAMES)
        end = min(frames, start + window)
        try:
            result = network(x[None, :, first * steps_in : (end + MARGIN_FRAMES) * steps_in])
        except RuntimeError as error:
            if window <= SHORTEST_WINDOW_FRAMES or not is_out_of_memory(error):
                raise
            window //= 2  # the margins give any window the same result
            continue
        parts.append(result[0, :, (start - first) * steps_out : (end - first) * steps_out].cpu())
        start = end
    return torch.cat(parts, 1)


def encode(encoder: Any, audio: Tensor) -> Tensor:
    """[2, samples] -> [frames, 64]: the posterior's mean, so that the same song gives the same latents."""
    device = encoder.conv1.bias.device
    return in_windows(lambda part: encoder(part.to(device)), audio, SAMPLES_A_FRAME, 1)[:LATENT_CHANNELS].T.contiguous()


def decode(decoder: Any, latents: Tensor) -> Tensor:
    """[frames, 64] -> [2, samples]"""
    device = decoder.conv1.bias.device
    return in_windows(lambda part: decoder(part.to(device)), latents.T, 1, SAMPLES_A_FRAME)
