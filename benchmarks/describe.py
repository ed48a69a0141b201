"""How often `describe` finds the tempo and key of made-up pieces, and how often it answers where there is none."""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from acestep_lora.tools.describe.music import RATE, TONICS, key_of, tempo_of

SCALES = {"major": [0, 2, 4, 5, 7, 9, 11], "minor": [0, 2, 3, 5, 7, 8, 10]}
# Chords by their degree in the scale, from 0.
PROGRESSIONS = {
    "major": [[0, 3, 4, 0], [0, 4, 5, 3], [0, 5, 3, 4], [0, 1, 4, 0], [0, 3, 0, 4]],
    "minor": [[0, 3, 4, 0], [0, 5, 2, 6], [0, 6, 5, 6], [0, 5, 3, 4], [0, 3, 0, 4]],
}
# A bar in eighth notes: k is a kick, s a snare and h a hi-hat.
DRUMS = ["khshkhsh", "khkhkhkh", "khskhksh", "k.s.kks.", "khshsh", "........"]


class Piece(NamedTuple):
    bpm: float
    tonic: int  # semitones above C
    mode: str
    drums: str = DRUMS[0]
    cents: float = 0  # away from A = 440 Hz
    looseness: float = 0  # the spread of each note's timing, in seconds


def random_piece(rng: np.random.Generator) -> Piece:
    return Piece(
        bpm=int(rng.integers(65, 181)),
        tonic=int(rng.integers(12)),
        mode=str(rng.choice(list(SCALES))),
        drums=str(rng.choice(DRUMS)),
        cents=rng.uniform(-35, 35),
        looseness=rng.uniform(0, 0.015),
    )


def tone(pitch: float, seconds: float, decay: float = 3) -> np.ndarray:
    time = np.arange(int(seconds * RATE), dtype=np.float32) / RATE
    phase = 2 * np.pi * 440 * 2 ** ((float(pitch) - 69) / 12) * time
    partials = sum(np.sin(number * phase) / number for number in range(1, 6))
    return partials * np.exp(-decay * time) * np.minimum(1, np.minimum(time, seconds - time) / 0.01)


def drum(letter: str, rng: np.random.Generator) -> np.ndarray:
    time = np.arange(RATE // 5) / RATE
    noise = rng.standard_normal(len(time))
    if letter == "k":
        return 3 * np.sin(2 * np.pi * (50 * time + 3 * (1 - np.exp(-40 * time)))) * np.exp(-20 * time)
    if letter == "s":
        return noise * np.exp(-25 * time)
    return 0.15 * np.diff(noise, prepend=0) * np.exp(-70 * time)


def play(piece: Piece, seconds: float, rng: np.random.Generator, pitched: bool = True) -> np.ndarray:
    """Chords, a bass line, a melody that wanders through the scale, and drums, over a little noise."""
    audio = 0.02 * rng.standard_normal(int(seconds * RATE))
    eighth = 30 / piece.bpm
    progression = PROGRESSIONS[piece.mode][rng.integers(5)]

    def add(sound: np.ndarray, step: int) -> None:
        start = max(0, int((step * eighth + rng.normal(0, piece.looseness)) * RATE))
        place = audio[start : start + len(sound)]
        place += rng.uniform(0.7, 1) * sound[: len(place)]

    def pitch(degree: int) -> float:
        return 48 + piece.tonic + piece.cents / 100 + 12 * (degree // 7) + SCALES[piece.mode][degree % 7]

    melody = 14
    for step in range(int(seconds / eighth)):
        bar, place = divmod(step, len(piece.drums))
        root = progression[bar % len(progression)]
        if piece.drums[place] != ".":
            add(drum(piece.drums[place], rng), step)
        if not pitched:
            continue
        if place == 0:
            for degree in (root, root + 2, root + 4):
                add(0.5 * tone(pitch(degree), len(piece.drums) * eighth, decay=1), step)
        if place % 2 == 0:
            add(0.7 * tone(pitch(root - 7), 2 * eighth), step)
        if rng.random() < 0.6:
            melody = int(np.clip(melody + rng.integers(-2, 3), 10, 18))
            add(0.5 * tone(pitch(melody), eighth), step)
    return (audio / np.abs(audio).max()).astype(np.float32)


def noise(seconds: float, rng: np.random.Generator) -> np.ndarray:
    return 0.1 * rng.standard_normal(int(seconds * RATE), dtype=np.float32)


def held_chord(seconds: float, rng: np.random.Generator) -> np.ndarray:
    root = rng.uniform(45, 65)
    return sum(tone(root + step, seconds, decay=0) for step in (0, 4, 7)) / 6 + noise(seconds, rng) / 50


def random_notes(seconds: float, rng: np.random.Generator) -> np.ndarray:
    notes = [tone(int(rng.integers(48, 84)), rng.uniform(0.1, 0.9)) for _ in range(int(4 * seconds))]
    return np.concatenate(notes)[: int(seconds * RATE)] / 2


def changing_tempo(seconds: float, rng: np.random.Generator) -> np.ndarray:
    piece = random_piece(rng)
    return np.concatenate([play(piece._replace(bpm=piece.bpm * rise), seconds / 3, rng) for rise in (0.85, 1, 1.15)])


def drums_alone(seconds: float, rng: np.random.Generator) -> np.ndarray:
    return play(random_piece(rng)._replace(drums=str(rng.choice(DRUMS[:-1]))), seconds, rng, pitched=False)


Maker = Callable[[float, np.random.Generator], np.ndarray]
WITHOUT_TEMPO: list[Maker] = [noise, held_chord, random_notes, changing_tempo]
WITHOUT_KEY: list[Maker] = [noise, drums_alone, random_notes]


def judge_tempo(found: int | None, piece: Piece) -> str:
    if found is None:
        return "no answer"
    if abs(found - piece.bpm) <= 1:
        return "right"
    return "half or double" if min(abs(found - piece.bpm * ratio) for ratio in (0.5, 2)) <= 2 else "wrong"


def judge_key(found: str | None, piece: Piece) -> str:
    if found is None:
        return "no answer"
    name, mode = found.split()
    interval = (TONICS[mode].index(name) - piece.tonic) % 12
    if mode == piece.mode:
        return {0: "right", 5: "a fifth away", 7: "a fifth away"}.get(interval, "wrong")
    return "the relative key" if interval == (9 if mode == "minor" else 3) else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pieces", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--seed", type=int, default=1, help="the thresholds were chosen with 0")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    tempos: Counter[str] = Counter()
    keys: Counter[str] = Counter()
    for _ in range(options.pieces):
        piece = random_piece(rng)
        audio = play(piece, options.seconds, rng)
        tempos[judge_tempo(tempo_of(audio), piece)] += 1
        keys[judge_key(key_of(audio), piece)] += 1
    print(f"tempo: {dict(tempos.most_common())}\nkey: {dict(keys.most_common())}")
    count = max(1, options.pieces // 10)
    for find, makers in ((tempo_of, WITHOUT_TEMPO), (key_of, WITHOUT_KEY)):
        for make in makers:
            answers = sum(find(make(options.seconds, rng)) is not None for _ in range(count))
            print(f"{find.__name__}({make.__name__}): {answers} of {count} got an answer, and none should")


if __name__ == "__main__":
    main()
