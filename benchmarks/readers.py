"""How the time to read a song's text grows with its size. Four times the text should take about four times as long."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from acestep_lora import InputError
from acestep_lora.tools.audio import SAMPLE_RATE
from acestep_lora.tools.songs.planning import Request, plan_songs
from acestep_lora.tools.sound.wav import write_wav

GROWTH = 4


class Case(NamedTuple):
    file: str
    start: str
    repeated: str
    end: str = ""


CASES = {
    "plain lines": Case("a.lyrics.txt", "", "rain on the roof\n"),
    "one long line": Case("a.txt", "", "la "),
    "spaces": Case("a.txt", "# Languages\nen", " ", "la"),
    "lines after lyrics:": Case("a.txt", "lyrics:\n", "la\n"),
    "keys after lyrics:": Case("a.txt", "lyrics:\nla\n", "bpm: 90\n"),
    "lyrics: again and again": Case("a.txt", "", "lyrics: la\n"),
    "lines of a caption": Case("a.txt", "caption: calm\n", "slow\n"),
    "keys in a caption file": Case("a.caption.txt", "calm\n", "bpm: 90\n"),
    "a long language": Case("a.txt", "language: ", "-en", "!"),
    "<br>": Case("a.txt", "", "la<br>"),
    "unclosed elements": Case("a.txt", "<CAPTION>calm</CAPTION>", "la <x>"),
    "unclosed HTML": Case("a.lyrics.txt", "", "<a b=<v "),
    "LRC lines": Case("a.lrc", "", "[00:01.00]la\n"),
    "LRC times on one line": Case("a.lrc", "", "[00:01.00]", "la"),
    "LRC credits": Case("a.lrc", "", "[00:01.00]Music: Eve\n"),
    "subtitles": Case("a.srt", "", "1\n00:00:01,000 --> 00:00:02,000\nla\n\n"),
    "a site's text": Case("a.lyrics.txt", "1 Contributor", "See 1 Lyrics ", "Embed"),
    "notices": Case("a.lyrics.txt", "la\n", "*** not for sale ***\n"),
    "look-alike letters": Case("a.lyrics.txt", "", "th\u0435 "),
    "a prompt of verses": Case("a.txt", "prompt: la\n", "la\n"),
    "sections": Case("a.txt", "", "# Lyrics\nla\n"),
    "digits": Case("a.lyrics.txt", "", "1"),
    "chords": Case("a.lyrics.txt", "", "Am ", "x"),
    "CSV rows": Case("l.csv", "file,bpm\n", "a.wav,90\n"),
    "JSON lines": Case("metadata.jsonl", "", '{"file_name": "a.wav", "bpm": 90}\n'),
    "a long path": Case("metadata.jsonl", '{"file_name": "', "x/", '"}'),
    "many lyrics keys": Case("a.txt", "", "<lyrics>la</lyrics>\n"),
}


def seconds_to_read(case: Case, size: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "songs")
        folder.mkdir()
        write_wav(folder / "a.wav", torch.ones(2, SAMPLE_RATE // 10))
        text = case.start + case.repeated * (size // len(case.repeated)) + case.end
        (folder / case.file).write_text(text, encoding="utf-8")
        started = time.process_time()
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(InputError):
            plan_songs(Request(folder))
        return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kilobytes", type=int, default=100, help="the size of the smaller file")
    size = 1000 * parser.parse_args().kilobytes
    seconds_to_read(CASES["plain lines"], 100)  # the first reading imports the audio library
    for name, case in CASES.items():
        small = seconds_to_read(case, size)
        large = seconds_to_read(case, GROWTH * size)
        print(f"{name:26}{large:7.2f} s  {large / max(small, 1e-3):5.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
