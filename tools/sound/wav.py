"""Writing audio as a wav file."""

import os
import wave
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import atomic_write, remove, temporary_for
from ...runtime import InputError, RunError, inline, retry_if_locked
from ..audio import PEAK, SAMPLE_RATE


def check_writable(path: Path) -> None:
    """By trying, since each file system has rules of its own for names."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_for(path).touch()
        remove(temporary_for(path))
        if path.exists():  # on Windows a player may hold it
            retry_if_locked(os.replace, path, path)
    except OSError as error:
        raise InputError(f"{inline(path)} cannot be written ({error.strerror}); choose another name") from error


def write_wav(path: Path, audio: Tensor) -> None:
    """16-bit, with its peak at -1 dBFS."""
    if not audio.isfinite().all():
        raise RunError(f"the audio for {path} holds NaN or infinity; try --precision fp32, or a lower strength")
    samples = (audio * (PEAK * 32767 / audio.abs().max().clamp_min(1e-9))).round().T.contiguous().to(torch.int16)
    with atomic_write(path) as draft, wave.open(str(draft), "wb") as file:
        file.setparams((2, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.numpy().tobytes())
