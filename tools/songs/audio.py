"""Audio files in and out, as 48 kHz stereo, and their level."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...console import InputError, warn
from ...data import MAX_FRAMES
from ...decoder import FRAMES_PER_SECOND
from ...files import is_lfs_pointer

SAMPLE_RATE = 48_000
SAMPLES_A_FRAME = SAMPLE_RATE // FRAMES_PER_SECOND
PEAK = 10 ** (-1 / 20)
TARGET_LUFS = -14.0
SILENT_PEAK = 10 ** (-60 / 20)
# No playlists, which would make the decoder open other files or addresses.
CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,mov,mp4,m4a,aac,matroska,webm"
# The two filters of ITU-R BS.1770 at 48 kHz, each as its numerator and denominator.
K_WEIGHTING = [
    ([1.53512485958697, -2.69169618940638, 1.19839281085285], [1.0, -1.69065929318241, 0.73248077421585]),
    ([1.0, -2.0, 1.0], [1.0, -1.99004745483398, 0.99007225036621]),
]


def decoded_pieces(path: Path, limit: int) -> list[np.ndarray]:
    """Each [samples, 2], up to the first that passes the limit."""
    import av

    options = {"format_whitelist": CONTAINERS}
    with path.open("rb") as file, av.open(file, "r", options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise InputError("it holds no audio; replace it")
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        pieces: list[np.ndarray] = []
        samples = damaged = 0

        def add(frame: av.AudioFrame | None) -> int:
            new = [part.to_ndarray().reshape(part.samples, -1) for part in resampler.resample(frame)]
            pieces.extend(piece[:, [0, min(1, piece.shape[1] - 1)]] for piece in new)
            return sum(map(len, new))

        for packet in container.demux(container.streams.audio[0]):
            try:
                samples += sum(add(frame) for frame in packet.decode())
            except av.InvalidDataError:
                damaged += 1
            if samples > limit:
                break
        samples += add(None)
        promised = (container.duration or 0) / av.time_base
    if damaged > 2:  # a tag at the end of an mp3 often counts as one
        raise InputError(f"{damaged} stretches of it are damaged; export it again")
    if damaged or samples < min(limit, (0.95 * promised - 0.5) * SAMPLE_RATE):
        warn(f"{path} may be damaged or cut off: {samples / SAMPLE_RATE:.1f} s of {promised:.1f} s could be read")
    return pieces


def read_audio(path: Path, max_seconds: float | None = None) -> Tensor:
    """[2, samples]. Mono is doubled, and channels after the second are dropped."""
    import av

    most = MAX_FRAMES * SAMPLES_A_FRAME
    limit = min(most, round(max_seconds * SAMPLE_RATE)) if max_seconds else most
    try:
        pieces = decoded_pieces(path, limit)
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        if is_lfs_pointer(path):
            raise InputError("it is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"it cannot be decoded as audio ({reason}); export it again, as wav or flac") from error
    samples = sum(map(len, pieces))
    if samples < SAMPLES_A_FRAME:
        raise InputError(f"it is shorter than one frame of {1 / FRAMES_PER_SECOND} s; replace it")
    if samples > limit == most:
        raise InputError(
            f"it is over the limit of {most // SAMPLE_RATE // 60} minutes; split it or give --max-duration"
        )
    audio = torch.from_numpy(np.concatenate(pieces)[:limit].T)
    if not audio.isfinite().all():
        raise InputError("its samples hold NaN or infinity; export it again")
    return audio


def loudness(audio: Tensor) -> float:
    """Integrated loudness in LUFS, after ITU-R BS.1770."""
    tenth, lead_in = SAMPLE_RATE // 10, SAMPLE_RATE // 2
    size = 100 * tenth + lead_in
    delay = np.exp(-2j * np.pi * np.fft.rfftfreq(size))
    response = math.prod(np.polyval(top[::-1], delay) / np.polyval(bottom[::-1], delay) for top, bottom in K_WEIGHTING)
    tenths = []
    for start in range(0, audio.shape[1], 100 * tenth):  # in stretches, each after a lead-in for the filters to settle
        skipped = min(start, lead_in)
        stretch = audio[:, start - skipped : start + 100 * tenth].numpy()
        weighted = np.fft.irfft(np.fft.rfft(stretch, size) * response, size)[:, skipped : stretch.shape[1]]
        power = np.square(weighted).sum(0)
        tenths += [power[at : at + tenth].mean() for at in range(0, len(power), tenth)]
    blocks = np.convolve(tenths, np.ones(min(4, len(tenths))) / min(4, len(tenths)), "valid")
    blocks = blocks[blocks > 10 ** ((-70 + 0.691) / 10)]
    return -0.691 + 10 * math.log10(blocks[blocks > blocks.mean() / 10].mean()) if len(blocks) else -math.inf


def normalised(audio: Tensor, method: str) -> Tensor:
    """`peak` goes to -1 dBFS, and `loudness` to -14 LUFS as far as that peak allows. Silence stays as it is."""
    peak = float(audio.abs().max())
    if method == "none" or peak < SILENT_PEAK:
        return audio
    wanted = 10 ** ((TARGET_LUFS - loudness(audio)) / 20) if method == "loudness" else math.inf
    return audio * min(wanted, PEAK / peak)
