"""The stages of `describe`: which keys each one drafts, and how it listens to a song."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..audio import read_audio
from ..languages import CODE_OF
from ..songs.fields import meaning
from ..songs.song import Song
from ..songs.writing import Machine
from . import captions
from .captions import Captioner, planner_name

DEFAULT_WHISPER = "openai/whisper-large-v3-turbo"  # the largest one's encoder, with a decoder that fits a home GPU
# From a song and the keys that it lacks to a value for each, or None where that is not clear.
Listen = Callable[[Song, list[str]], dict[str, object]]


@dataclass(frozen=True)
class Drafting:
    """The models that `describe` may use. Tempo and key need none, and are always drafted."""

    caption_model: str | None = None
    whisper_model: str | None = None


class Stage(NamedTuple):
    title: str
    keys: list[str]
    load: Callable[[torch.device], Listen]  # the models live as long as its result
    model: str | None = None  # its name in a draft
    less_memory: str = "close other programs"


def caption_stage(caption_model: str, model: str, machine: Machine) -> Stage:
    planner = planner_name(caption_model)

    def load(device: torch.device) -> Listen:
        captioner = Captioner(planner, model, machine.checkpoint_dir, device)

        def listen(song: Song, keys: list[str]) -> dict[str, object]:
            caption = captioner.caption(read_audio(song.path, captions.LONGEST_SECONDS))
            return {"caption": meaning("caption", caption)}  # which makes None of an answer such as N/A

        return listen

    less_memory = "close other programs, or add --device cpu or --caption-model 0.6B"
    return Stage("Captions", ["caption"], load, Path(planner).name, less_memory)


def tempo_and_key(song: Song, keys: list[str]) -> dict[str, object]:
    from . import music

    audio = music.read_mono(song.path, music.LONGEST_SECONDS)
    estimators = {"bpm": music.tempo_of, "key": music.key_of}
    return {key: estimators[key](audio) for key in keys}


def lyrics_stage(name: str) -> Stage:
    def load(device: torch.device) -> Listen:
        from .lyrics import Whisper
        from .music import read_mono

        whisper = Whisper(name, device)

        def listen(song: Song, keys: list[str]) -> dict[str, object]:
            heard = whisper.hear(read_mono(song.path), song.description.text.language)
            # Whisper knows more languages than the model.
            return {"language": CODE_OF.get(heard.language), "lyrics": heard.as_lrc()}

        return listen

    less_memory = "close other programs, or add --device cpu or --whisper-model openai/whisper-small"
    return Stage("Lyrics", ["language", "lyrics"], load, Path(name).name, less_memory)


def stages_for(drafting: Drafting, model: str, machine: Machine) -> list[Stage]:
    stages = [caption_stage(drafting.caption_model, model, machine)] if drafting.caption_model else []
    stages.append(Stage("Tempo and key", ["bpm", "key"], lambda device: tempo_and_key))
    if drafting.whisper_model:
        stages.append(lyrics_stage(drafting.whisper_model))
    return stages
