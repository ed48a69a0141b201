"""Makes audio from a caption, lyrics and metas, with or without an adapter."""

import argparse
import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from ...base_model import Source, empty_decoder, find_model
from ...checkpoint import AdapterWeights, load_adapter, match_modules, read_adapter
from ...console import InputError, RunError, say
from ...data import MAX_FRAMES, Load
from ...decoder import FRAMES_PER_SECOND
from ...device import DTYPES, choose_device, choose_precision, is_out_of_memory
from ..adapters.facts import adaptable_shapes, base_model_for, check_fingerprint
from ..arguments import add_device_flag, add_encoding_flag, add_model_flags, command_parser, number, user_path
from ..encoders.conditioning import Conditioner, release
from ..encoders.encoder import context_for
from ..encoders.parts import VAE_FOLDER, find_part, require_audio_extra
from ..encoders.vae import VAE_FILE, decode, load_half
from ..songs.prompts import song_text
from ..songs.sidecars import read_typed
from .model import sampling_model
from .sampler import Sampling, generate, seeded_noise
from .wav import write_wav


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("sample", __doc__)
    add = parser.add_argument
    add("--caption", required=True, help="the style, with the adapter's trigger word")
    add("--output", type=user_path, required=True, help="the .wav file to write")
    add_model_flags(parser, None)
    add("--adapter", type=user_path, help="any LoRA or LoKr")
    add("--strength", type=number(float), help="scales the adapter's change (default: 1)")
    add("--compare", action="store_true", help="also write the base model's version, as NAME.base.wav")
    add("--lyrics-file", type=user_path, help="default: instrumental")
    add_encoding_flag(parser)
    seconds = number(float, least=1, most=MAX_FRAMES // FRAMES_PER_SECOND)
    add("--duration", type=seconds, default=30, help="in seconds (default: 30)")
    add("--bpm")
    add("--keyscale", "--key", help="such as 'C# major'")
    add("--timesignature", "--time-signature", help="2, 3, 4 or 6")
    add("--language", help="of the lyrics, such as en")
    add("--seed", type=number(int, least=0, most=2**63 - 1), default=42, help="default: 42")
    add("--steps", type=number(int, least=1, most=1000), help="default: 8 for turbo, else 32")
    add("--guidance", type=number(float, least=0), help="default: none for turbo, else 7")
    add("--shift", type=number(float, above=0), help="default: 3")
    add_device_flag(parser)
    add("--precision", choices=["auto", *DTYPES], default="auto", help="of the decoder; the other models are fp32")
    add("--quantize", choices=["none", "int8"], default="none", help="how to store the decoder's weights")
    add("--offload-layers", "--blocks-to-swap", type=number(int, least=0), help="default: as memory requires")
    options = parser.parse_args(arguments)
    if options.output.suffix.lower() != ".wav" or options.output.is_dir():
        raise InputError(f"--output {options.output} is not a .wav file's name; give one, such as song.wav")
    if not options.adapter and (options.compare or options.strength is not None):
        raise InputError("--compare and --strength need an adapter; add --adapter")
    return options


def latents_by_file(
    options: argparse.Namespace,
    source: Source,
    adapter: AdapterWeights | None,
    device: torch.device,
    inputs: tuple[Tensor, Tensor, Tensor],
) -> dict[Path, Tensor]:
    precision, reason = choose_precision(options.precision, device)
    chosen = {name: value for name in ("steps", "guidance", "shift") if (value := getattr(options, name)) is not None}
    noise, _, condition = inputs
    load = Load(songs=1, frames=len(noise), rows=len(condition))
    int8 = options.quantize == "int8"
    with sampling_model(source, device, DTYPES[precision], int8, options.offload_layers, load) as model:
        sampling = dataclasses.replace(Sampling.usual(model), **chosen)
        say(
            f"Sampling with {source} on {device}, in {precision} ({reason}): "
            f"{sampling.steps} steps, seed {options.seed}"
        )
        results = {}
        if options.compare:
            results[options.output.with_suffix(".base.wav")] = generate(model, *inputs, sampling)
        if adapter:
            check_fingerprint(adapter, source, model.fingerprint)
            load_adapter(model.decoder, options.adapter, 1.0 if options.strength is None else options.strength)
        return results | {options.output: generate(model, *inputs, sampling)}


def sample(options: argparse.Namespace) -> None:
    lyrics = read_typed(options.lyrics_file, options.encoding) if options.lyrics_file else None
    text, doubts = song_text(vars(options) | {"lyrics": lyrics})
    if doubts:
        raise InputError(f"--{doubts[0]}")
    device, adapter = choose_device(options.device), read_adapter(options.adapter) if options.adapter else None
    if adapter:
        source = base_model_for(options.adapter, adapter, options.model, options.checkpoint_dir)
        match_modules(adapter, adaptable_shapes(empty_decoder(source)), options.adapter)
    else:
        source = find_model(options.model or "turbo", options.checkpoint_dir)
    conditioner = Conditioner(source, options.checkpoint_dir, device)
    vae = find_part(VAE_FOLDER, options.checkpoint_dir, source)
    vae.file(VAE_FILE)  # if it is missing, that is told before the work

    frames = round(options.duration * FRAMES_PER_SECOND)
    seconds = frames // FRAMES_PER_SECOND
    condition = conditioner.condition(conditioner.fitted(text, seconds, options.output.name), seconds)
    release(device)
    inputs = seeded_noise(frames, options.seed), context_for(conditioner.silence, frames), condition
    results = latents_by_file(options, source, adapter, device, inputs)
    release(device)
    decoder = load_half(vae, "decoder", device)
    for path, latents in results.items():
        write_wav(path, decode(decoder, latents))
        say(f"Wrote {path}")


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    require_audio_extra("sample")
    try:
        sample(options)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("out of memory; try --quantize int8, a shorter --duration, or --device cpu") from error
    return 0
