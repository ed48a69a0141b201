"""A song's tempo and key, or None where they are not clear. `benchmarks/describe.py` measures both."""

import librosa
import numpy as np

RATE = 16_000  # what Whisper takes, and enough for beats and notes
SHORTEST_SECONDS = 8
LONGEST_SECONDS = 600  # bounds the memory

ONSETS_A_SECOND = 100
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
LEAST_NOTE_CONTRAST = 0.1  # noise sounds all twelve notes about equally
LEAST_KEY_FIT = 0.75
LEAST_KEY_LEAD = 0.05


def mono(audio: np.ndarray, rate: int) -> np.ndarray:
    """[channels, samples] at any rate -> [samples] at RATE."""
    return librosa.resample(audio.mean(0), orig_sr=rate, target_sr=RATE)


def is_too_little(audio: np.ndarray) -> bool:
    return len(audio) < SHORTEST_SECONDS * RATE or np.abs(audio).max() < 1e-3


def regularity(onsets: np.ndarray) -> np.ndarray:
    """For each of TEMPOS, how alike the onsets are to those one to four beats later. 1 is exactly alike."""
    if onsets.std() < LEAST_ONSET_DECIBELS:
        return np.zeros(len(TEMPOS))
    # Without this, a passage that is merely busier than the rest would look regular at every tempo.
    surroundings = np.convolve(onsets, np.ones(ONSETS_A_SECOND) / ONSETS_A_SECOND, "same")
    likeness = librosa.autocorrelate(onsets - surroundings)
    lags = np.outer(60 * ONSETS_A_SECOND / TEMPOS, np.arange(1, BEATS_COMPARED + 1))
    return np.interp(lags, np.arange(len(likeness)), likeness / likeness[0]).mean(1)


def tempo_of(audio: np.ndarray) -> int | None:
    """The tempo that fits the whole song best, if most of its sections keep to it."""
    if is_too_little(audio):
        return None
    audio = audio[: LONGEST_SECONDS * RATE]
    onsets = librosa.onset.onset_strength(y=audio, sr=RATE, hop_length=RATE // ONSETS_A_SECOND, n_fft=1024, lag=2)
    section_count = max(2, round(len(audio) / RATE / SECTION_SECONDS))
    sections = np.array([regularity(section) for section in np.array_split(onsets, section_count)])
    tempo = TEMPOS[np.argmax(sections.mean(0) * TEMPO_PREFERENCE)]
    own_tempos = TEMPOS[np.argmax(sections * TEMPO_PREFERENCE, axis=1)]
    agrees = np.any([np.abs(own_tempos / (tempo * factor) - 1) <= SAME_TEMPO for factor in (0.5, 1, 2)], axis=0)
    is_steady = agrees & (sections.max(1) >= LEAST_REGULARITY)
    return round(tempo) if is_steady.mean() >= LEAST_STEADY_SHARE else None


def note_strengths(audio: np.ndarray) -> np.ndarray:
    """The twelve notes from C up. Each is measured flat, true and sharp, since not every band tunes to 440 Hz."""
    chroma = librosa.feature.chroma_cqt(
        y=audio, sr=RATE, hop_length=1024, n_octaves=6, n_chroma=36, bins_per_octave=36, tuning=0.0, norm=None
    )
    by_tuning = np.roll(chroma.mean(1), 1).reshape(12, 3)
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
