"""A song's tempo and key, or None where they are not clear. `benchmarks/describe.py` measures both."""

import contextlib
import math
from pathlib import Path

import av
import numpy as np
import torch
from transformers.audio_utils import mel_filter_bank, power_to_db

from ..audio import SAMPLE_RATE, AudioReader

RATE = 16_000  # what Whisper takes, and enough for beats and notes
SHORTEST_SECONDS = 8
LONGEST_SECONDS = 600  # bounds the memory

ONSETS_A_SECOND = 100
ONSET_WINDOW_SAMPLES = 1024
MEL_BANDS = 128
SECTION_SECONDS = 15
TEMPOS = np.arange(55, 200, 0.25)
BEATS_COMPARED = 4
# Twice or half a tempo fits the onsets as well. Listeners mostly choose the one nearer to 120.
TEMPO_PREFERENCE = np.exp(-0.5 * np.log2(TEMPOS / 120) ** 2)
LEAST_ONSET_DECIBELS = 0.2  # held notes ripple regularly too, but faintly
LEAST_REGULARITY = 0.15
SAME_TEMPO = 0.03
LEAST_STEADY_SHARE = 0.6

# How well each of the twelve notes fits a key, from its tonic up: Krumhansl and Kessler's listener ratings.
PROFILES = {
    "major": [6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88],
    "minor": [6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17],
}
TONICS = {
    "major": ["C", "Db", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B"],
    "minor": ["C", "C#", "D", "Eb", "E", "F", "F#", "G", "G#", "A", "Bb", "B"],
}
NOTE_WINDOW_SAMPLES = 16_384  # about a second, which tells thirds of a semitone apart in the bass
# Six octaves from C1 up, as MIDI numbers. Each note is flat, true and sharp, since not every band tunes to 440 Hz.
PITCHES = 24 + (np.arange(6 * 36) - 1) / 3
LEAST_NOTE_CONTRAST = 0.1  # noise sounds all twelve notes about equally
LEAST_KEY_FIT = 0.75
LEAST_KEY_LEAD = 0.05


def read_mono(path: Path, max_seconds: float = math.inf) -> np.ndarray:
    """Return a file's audio as [samples] at RATE. It is converted a second at a time, so an album fits in memory."""
    resampler = av.AudioResampler(rate=RATE)
    parts = []
    with contextlib.closing(AudioReader(path)) as reader:
        for second in reader.seconds_until(max_seconds * SAMPLE_RATE):
            frame = av.AudioFrame.from_ndarray(second.mean(1, np.float32)[None], format="flt", layout="mono")
            frame.sample_rate = SAMPLE_RATE
            parts += resampler.resample(frame)
    return np.concatenate([part.to_ndarray()[0] for part in [*parts, *resampler.resample(None)]])


def spectrogram(audio: np.ndarray, window_samples: int, hop_samples: int) -> np.ndarray:
    """Return the magnitudes as [frequencies, frames]."""
    window = torch.hann_window(window_samples)
    spectra = torch.stft(
        torch.from_numpy(audio).float(), window_samples, hop_samples, window=window, return_complex=True
    )
    return spectra.abs().numpy()


def is_too_little(audio: np.ndarray) -> bool:
    return len(audio) < SHORTEST_SECONDS * RATE or np.abs(audio).max() < 1e-3


def onset_strengths(audio: np.ndarray) -> np.ndarray:
    """Return the spectral flux: by how many decibels the mel bands rise within 20 ms, on average."""
    power = spectrogram(audio, ONSET_WINDOW_SAMPLES, RATE // ONSETS_A_SECOND) ** 2
    filters = mel_filter_bank(len(power), MEL_BANDS, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    decibels = power_to_db(filters.T.astype(np.float32) @ power, db_range=80)
    return (decibels[:, 2:] - decibels[:, :-2]).clip(min=0).mean(0)


def regularity(onsets: np.ndarray) -> np.ndarray:
    """For each of TEMPOS, how alike the onsets are to those one to four beats later. 1 is exactly alike."""
    if onsets.std() < LEAST_ONSET_DECIBELS:
        return np.zeros(len(TEMPOS))
    # Without this, a passage that is merely busier than the rest would look regular at every tempo.
    surroundings = np.convolve(onsets, np.ones(ONSETS_A_SECOND) / ONSETS_A_SECOND, "same")
    accents = onsets - surroundings
    likeness = np.correlate(accents, accents, "full")[len(accents) - 1 :]
    lags = np.outer(60 * ONSETS_A_SECOND / TEMPOS, np.arange(1, BEATS_COMPARED + 1))
    return np.interp(lags, np.arange(len(likeness)), likeness / likeness[0]).mean(1)


def tempo_of(audio: np.ndarray) -> int | None:
    """The tempo that fits the whole song best, if most of its sections keep to it."""
    if is_too_little(audio):
        return None
    audio = audio[: LONGEST_SECONDS * RATE]
    onsets = onset_strengths(audio)
    section_count = max(2, round(len(audio) / RATE / SECTION_SECONDS))
    sections = np.array([regularity(section) for section in np.array_split(onsets, section_count)])
    tempo = TEMPOS[np.argmax(sections.mean(0) * TEMPO_PREFERENCE)]
    own_tempos = TEMPOS[np.argmax(sections * TEMPO_PREFERENCE, axis=1)]
    agrees = np.any([np.abs(own_tempos / (tempo * factor) - 1) <= SAME_TEMPO for factor in (0.5, 1, 2)], axis=0)
    is_steady = agrees & (sections.max(1) >= LEAST_REGULARITY)
    return round(tempo) if is_steady.mean() >= LEAST_STEADY_SHARE else None


def note_strengths(audio: np.ndarray) -> np.ndarray:
    """Return how strongly the twelve notes from C up sound, in the tuning that fits best."""
    power = spectrogram(audio, NOTE_WINDOW_SAMPLES, NOTE_WINDOW_SAMPLES // 4) ** 2
    centres = 440 * 2 ** ((PITCHES[:, None] - 69) / 12) * NOTE_WINDOW_SAMPLES / RATE  # in bins
    # As in a constant-Q transform, a pitch gathers the bins up to its neighbours, and low pitches weigh more.
    widths = np.maximum(1, centres * (2 ** (1 / 36) - 1))
    filters = (1 - np.abs(np.arange(len(power)) - centres) / widths).clip(min=0) / centres
    by_pitch = np.sqrt(filters.astype(np.float32) @ power).mean(1)
    by_tuning = by_pitch.reshape(-1, 12, 3).sum(0)
    return by_tuning[:, by_tuning.sum(0).argmax()]


def key_of(audio: np.ndarray) -> str | None:
    """The key whose profile is most like the notes that sound, if no other comes close."""
    if is_too_little(audio):
        return None
    notes = note_strengths(audio[: LONGEST_SECONDS * RATE])
    if notes.std() <= LEAST_NOTE_CONTRAST * notes.mean():
        return None
    fits = {
        f"{tonic} {mode}": np.corrcoef(notes, np.roll(profile, semitones))[0, 1]
        for mode, profile in PROFILES.items()
        for semitones, tonic in enumerate(TONICS[mode])
    }
    best, second = sorted(fits, key=fits.__getitem__, reverse=True)[:2]
    is_clear = fits[best] >= LEAST_KEY_FIT and fits[best] - fits[second] >= LEAST_KEY_LEAD
    return best if is_clear else None
