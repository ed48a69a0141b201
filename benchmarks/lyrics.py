"""How many words a Whisper gets wrong in recorded songs, through the loop of `describe`, and how long that takes.

Beside each NAME.mp3 lies NAME.csv, whose column `lyrics_line` has the sung lines, as in the JamendoLyrics data set.
"""

import argparse
import csv
import re
import time

from acestep_lora.runtime import choose_device, user_path
from acestep_lora.tools.describe.lyrics import Whisper
from acestep_lora.tools.describe.music import RATE, read_mono
from acestep_lora.tools.describe.stages import DEFAULT_WHISPER

from .common import hardware


def words_in(lines: list[str]) -> list[str]:
    return re.findall(r"\w+", " ".join(lines).casefold())


def word_errors(sung: list[str], heard: list[str]) -> int:
    """Return how many words must be changed, added or removed to turn the one into the other."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(sung, 1):
        above = row
        row = [count]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("songs", type=user_path, help="the folder of the songs and their lines")
    parser.add_argument("--whisper-model", default=DEFAULT_WHISPER)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = choose_device(options.device)
    whisper = Whisper(options.whisper_model, device)
    print(f"{hardware(device)}\n\n| Song | Length | Words | Errors | Time |\n|---|---|---|---|---|")
    for path in sorted(options.songs.glob("*.mp3")):
        with path.with_suffix(".csv").open(encoding="utf-8", newline="") as file:
            sung = words_in([row["lyrics_line"] for row in csv.DictReader(file)])
        audio = read_mono(path)
        started = time.perf_counter()
        heard = whisper.hear(audio)
        seconds = time.perf_counter() - started
        errors = word_errors(sung, words_in([line.words for line in heard.lines]))
        cells = [
            path.name,
            f"{len(audio) / RATE:.0f} s",
            len(sung),
            f"{errors} ({errors / len(sung):.0%})",
            f"{seconds:.0f} s",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
