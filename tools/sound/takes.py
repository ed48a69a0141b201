"""What `sample` and `compare` share: their flags, and one prompt played through several choices of adapters."""

import argparse
import dataclasses
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...injection import attach
from ...runtime import InputError, RunError, choose_device, inline, is_out_of_memory, say, user_path, warn
from ...settings import Parser
from ..adapters.choice import ChosenAdapter, check_fingerprints, fitting_base_model
from ..arguments import add_encoding_flag, add_model_flags, number
from ..encoders.conditioning import Conditioner, release
from ..encoders.hints import Hinter
from ..encoders.parts import VAE_FOLDER, find_part
from ..encoders.vae import VAE_FILE, decode, load_half
from ..inference import add_decoder_flags, inference_model
from ..models import Source, find_model
from ..songs.planning import lyrics_in_file
from .cover import Original, encode_cover
from .prompt import DEFAULT_SECONDS, DEFAULT_SEED, SECONDS_LIMITS, SEED_LIMITS, Prompt, encode_prompts
from .sampler import Cover, Inputs, Sampling, generate
from .wav import check_writable, write_wav


class Take(NamedTuple):
    path: Path  # the wav file to write
    adapters: list[ChosenAdapter]  # none for the base model


class Request(NamedTuple):
    prompt: Prompt
    original: Original | None  # the song, if it is a cover


def add_sampling_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--caption", required=True, help="the style, with the adapter's trigger word")
    add_model_flags(parser, None)
    add("--lyrics-file", type=user_path, help="default: instrumental")
    add_encoding_flag(parser)
    seconds = number(float, **SECONDS_LIMITS)
    add("--duration", type=seconds, help=f"in seconds (default: {DEFAULT_SECONDS}, or the length of --cover)")
    add("--cover", type=user_path, metavar="AUDIO", help="a song whose hints the music follows")
    share = number(float, least=0, most=1)
    add("--cover-strength", type=share, help="the share of the steps that follow it (default: 1)")
    add("--bpm")
    add("--keyscale", "--key", help="such as 'C# major'")
    add("--timesignature", "--time-signature", help="2, 3, 4 or 6")
    add("--language", help="of the lyrics, such as en")
    add("--seed", type=number(int, **SEED_LIMITS), default=DEFAULT_SEED, help="default: %(default)s")
    add("--steps", type=number(int, least=1, most=1000), help="default: 8 for turbo, else 32")
    add("--guidance", type=number(float, least=0), help="default: none for turbo, else 7")
    add("--shift", type=number(float, above=0), help="default: 3")
    add_decoder_flags(parser)


def request_of(options: argparse.Namespace) -> Request:
    fields = {name: value for name, value in vars(options).items() if value is not None}
    if options.lyrics_file:
        fields = lyrics_in_file(options.lyrics_file, options.encoding) | fields
        if "lyrics" not in fields:
            warn(f"{inline(options.lyrics_file)} holds no lyrics, so the music is instrumental")
    try:
        prompt = Prompt.of(fields)
    except InputError as error:
        raise InputError(f"--{error}") from error
    if not options.cover:
        if "cover_strength" in fields:
            raise InputError("--cover-strength needs a song; add --cover AUDIO")
        return Request(prompt, None)
    most_frames = prompt.frames if options.duration else None
    original = Original.read(options.cover, most_frames, fields.get("cover_strength", 1.0))
    return Request(dataclasses.replace(prompt, frames=original.frames), original)


def adapters_in(takes: list[Take]) -> list[ChosenAdapter]:
    return [adapter for take in takes for adapter in take.adapters]


def latents_of(
    takes: list[Take],
    inputs: Inputs,
    cover: Cover | None,
    source: Source,
    device: torch.device,
    options: argparse.Namespace,
) -> list[Tensor]:
    flags = {"steps": options.steps, "guidance": options.guidance, "shift": options.shift}
    given = {name: value for name, value in flags.items() if value is not None}
    rows = max(len(inputs.condition), len(cover.condition) if cover else 0)
    with inference_model(source, device, options, len(inputs.noise), rows) as model:
        sampling = dataclasses.replace(Sampling.usual(model), **given)
        say(f"Sampling {sampling.steps} steps, with seed {options.seed}")
        if cover:
            say(f"The first {cover.steps_of(sampling.steps)} of the {sampling.steps} steps follow the song's hints")
        check_fingerprints(adapters_in(takes), source, model.fingerprint)
        results = []
        for take in takes:
            with ExitStack() as applied:
                for adapter in take.adapters:
                    applied.enter_context(attach(model.decoder, adapter.weights, adapter.strength, adapter.path))
                results.append(generate(model, *inputs, sampling, cover))
        return results


def write_takes(takes: list[Take], request: Request, options: argparse.Namespace) -> None:
    """Each model loads once, and has left the device before the next one comes."""
    prompt, original = request
    if original and any(os.path.exists(take.path) and take.path.samefile(original.path) for take in takes):
        raise InputError(f"the cover would replace its own song, {inline(original.path)}; choose another output")
    device = choose_device(options.device)
    adapters = adapters_in(takes)
    if adapters:
        source = fitting_base_model(adapters, options.model, options.checkpoint_dir)
    else:
        source = find_model(options.model or "turbo", options.checkpoint_dir)
    for trigger in dict.fromkeys(adapter.weights.trigger_phrase for adapter in adapters):
        prompt.mention_missing(trigger)
    conditioner = Conditioner(source, options.checkpoint_dir, device)
    hinter = Hinter(conditioner) if original else None
    vae = find_part(VAE_FOLDER, options.checkpoint_dir, source)
    # A missing VAE, or a file that cannot be written, is told before the work.
    vae.file(VAE_FILE)
    for take in takes:
        check_writable(take.path)

    try:
        if original and hinter:
            inputs, cover = encode_cover(original, prompt, hinter, vae)
        else:
            inputs, cover = encode_prompts([prompt], conditioner)[0], None
        results = latents_of(takes, inputs, cover, source, device, options)
        release(device)
        decoder = load_half(vae, "decoder", device)
        for take, latents in zip(takes, results, strict=True):
            verb = "Replaced" if take.path.exists() else "Wrote"
            write_wav(take.path, decode(decoder, latents))
            say(f"{verb} {inline(take.path)}")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("out of memory; try --quantize int8, a shorter --duration, or --device cpu") from error
