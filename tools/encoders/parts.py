"""Finding the models that only the audio commands need: the VAE, the text encoder and the silence latent."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from ...data import load_pickle
from ...decoder import LATENT_CHANNELS, MAIN_REPOSITORY, SILENCE_FILE, install_folder
from ...runtime import InputError, detail, require_extra
from ..models import Source, find_model

VAE_FOLDER = "vae"
TEXT_ENCODER_FOLDER = "Qwen3-Embedding-0.6B"


def require_audio_extra(command: str) -> None:
    require_extra("audio", ["av", "diffusers", "tinytag", "transformers"], f"`{command}`")


def find_part(name: str, checkpoint_dir: str | None, model: Source | None) -> Source:
    """In an official install, else beside the model, else on the Hub."""
    places = [install_folder(checkpoint_dir)]
    if model and not model.repository:
        places.append(model.path.parent)
    for place in places:
        if (place / name / "config.json").is_file():
            return Source(name, place / name)
    detail(f"{name} is not in {' or '.join(map(str, dict.fromkeys(places)))}; using the Hub and its cache")
    return Source(name, Path(name), MAIN_REPOSITORY)


def silence_file(model: Source, checkpoint_dir: str | None) -> Path:
    if not model.is_single_file:
        return model.file(SILENCE_FILE)
    beside = model.path.with_name(SILENCE_FILE)
    return beside if beside.is_file() else find_model("turbo", checkpoint_dir).file(SILENCE_FILE)


def read_silence(path: Path) -> Tensor:
    """[frames, 64]. The file has the channels first."""
    try:
        stored = load_pickle(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(stored, Tensor) or stored.shape[:-1] != (1, LATENT_CHANNELS) or not stored.isfinite().all():
        raise InputError(f"{path} is not a silence latent of the shape [1, {LATENT_CHANNELS}, frames]; get it again")
    return stored[0].T.to(torch.float32, copy=True)


def stamp(files: Iterable[Path]) -> str:
    """Tells one model from another by 256 samples of each file, without reading gigabytes."""
    digest = hashlib.sha256()
    sample_bytes = 16_384
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(sample_bytes, size // 256)):
                file.seek(start)
                digest.update(file.read(sample_bytes))
    return digest.hexdigest()
