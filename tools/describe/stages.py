"""The stages of `describe`: which keys each one drafts, and how it listens to a song."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ..songs.audio import SAMPLE_RATE, read_audio
from ..songs.languages import CODE_OF
from ..songs.record import Entry, meaning
from .captions import DEFAULT_SIZE, Captioner, planner_name

DEFAULT_MODEL = "turbo"
DEFAULT_WHISPER = "openai/whisper-large-v3-turbo"  # the largest one's encoder, with a decoder that fits a home GPU
NO_WORDS = "[Instrumental]"
# From a song and the keys that it lacks to a value for each, or None where that is not clear.
Listen = Callable[[Entry, list[str]], dict[str, object]]


class Stage(NamedTuple):
    title: str
    keys: list[str]
    load: Callable[[torch.device], Listen]  # the models live as long as its result
    model: str | None = None  # its name in a draft
    less_memory: str = "close other programs"


def caption_stage(options: argparse.Namespace) -> Stage:
    planner = planner_name(options.caption_model or DEFAULT_SIZE)

    def load(device: torch.device) -> Listen:
        captioner = Captioner(planner, options.model or DEFAULT_MODEL, options.checkpoint_dir, device)
        # `meaning` makes None of an answer such as N/A.
        return lambda entry, keys: {"caption": meaning("caption", captioner.caption(read_audio(entry.path)))}

    less_memory = "close other programs, or add --device cpu or --caption-model 0.6B"
    return Stage("Captions", ["caption"], load, Path(planner).name, less_memory)


def tempo_and_key(entry: Entry, keys: list[str]) -> dict[str, object]:
    from .music import key_of, mono, tempo_of

    audio = mono(read_audio(entry.path).numpy(), SAMPLE_RATE)
    estimators = {"bpm": tempo_of, "key": key_of}
    return {key: estimators[key](audio) for key in keys}


def lyrics_stage(options: argparse.Namespace) -> Stage:
    name = options.whisper_model or DEFAULT_WHISPER

    def load(device: torch.device) -> Listen:
        from .lyrics import Whisper
        from .music import mono

        whisper = Whisper(name, device)

        def listen(entry: Entry, keys: list[str]) -> dict[str, object]:
            audio = mono(read_audio(entry.path).numpy(), SAMPLE_RATE)
            heard = whisper.hear(audio, meaning("language", entry.fields.get("language", "")))
            language = CODE_OF.get(heard.language)  # Whisper knows more languages than the model
            return {"language": language, "lyrics": "\n".join(heard.lines) or NO_WORDS}

        return listen

    less_memory = "close other programs, or add --device cpu or --whisper-model openai/whisper-small"
    return Stage("Lyrics", ["language", "lyrics"], load, Path(name).name, less_memory)


def wants_captions(options: argparse.Namespace) -> bool:
    return options.captions or options.caption_model is not None


def wants_lyrics(options: argparse.Namespace) -> bool:
    return options.lyrics or options.whisper_model is not None


def stages_for(options: argparse.Namespace) -> list[Stage]:
    stages = [caption_stage(options)] if wants_captions(options) else []
    stages.append(Stage("Tempo and key", ["bpm", "key"], lambda device: tempo_and_key))
    if wants_lyrics(options):
        stages.append(lyrics_stage(options))
    return stages
