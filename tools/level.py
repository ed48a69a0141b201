"""A song's peak and loudness, measured and set without a second copy of its samples."""

import math

import numpy as np
from torch import Tensor

from .audio import PEAK, SAMPLE_RATE, peak_of

TARGET_LUFS = -14.0
SILENT_PEAK = 10 ** (-60 / 20)
LUFS_OFFSET = -0.691
QUIETEST_LUFS = -70
# The two filters of ITU-R BS.1770 at 48 kHz, each as its numerator and denominator.
K_WEIGHTING = [
    ([1.53512485958697, -2.69169618940638, 1.19839281085285], [1.0, -1.69065929318241, 0.73248077421585]),
    ([1.0, -2.0, 1.0], [1.0, -1.99004745483398, 0.99007225036621]),
]


def weighted_powers(audio: Tensor) -> list[float]:
    """Of each tenth of a second. Filtered in stretches, each after a lead-in for the filters to settle."""
    tenth = SAMPLE_RATE // 10
    lead_in = SAMPLE_RATE // 2
    stretch_samples = 100 * tenth
    size = stretch_samples + lead_in
    delay = np.exp(-2j * np.pi * np.fft.rfftfreq(size))
    response = math.prod(np.polyval(top[::-1], delay) / np.polyval(bottom[::-1], delay) for top, bottom in K_WEIGHTING)
    powers = []
    for start in range(0, audio.shape[1], stretch_samples):
        skipped = min(start, lead_in)
        stretch = audio[:, start - skipped : start + stretch_samples].contiguous().numpy()
        weighted = np.fft.irfft(np.fft.rfft(stretch, size) * response, size)[:, skipped : stretch.shape[1]]
        power = np.square(weighted).sum(0)
        powers += [power[at : at + tenth].mean() for at in range(0, len(power), tenth)]
    return powers


def loudness(audio: Tensor) -> float:
    """Integrated loudness in LUFS, after ITU-R BS.1770.

    FFmpeg's ebur128 filter rounds its result, which would change the latents of songs that are already prepared.
    """
    powers = weighted_powers(audio)
    tenths_a_block = min(4, len(powers))
    blocks = np.convolve(powers, np.ones(tenths_a_block) / tenths_a_block, "valid")
    audible = blocks[blocks > 10 ** ((QUIETEST_LUFS - LUFS_OFFSET) / 10)]
    if not len(audible):
        return -math.inf
    foreground = audible[audible > audible.mean() / 10]
    return LUFS_OFFSET + 10 * math.log10(foreground.mean())


def normalise(audio: Tensor, method: str) -> Tensor:
    """In place. `peak` goes to -1 dBFS, and `loudness` to -14 LUFS as far as that peak allows. Silence stays."""
    peak = peak_of(audio)
    if method == "none" or peak < SILENT_PEAK:
        return audio
    gain = PEAK / peak
    if method == "loudness":
        gain = min(gain, 10 ** ((TARGET_LUFS - loudness(audio)) / 20))
    return audio.mul_(gain)
