"""What the benchmarks share: the full-size random models, and measuring a process."""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch

from acestep_lora.decoder import FRAMES_PER_SECOND
from acestep_lora.runtime import user_path
from acestep_lora.tools.synthetic import write_songs

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, str(ROOT / "acestep_lora.py")]
LIVE_ROWS = 300
SONGS_AN_UPDATE = 4


def benchmark_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--work-dir", type=user_path, default="benchmark_files", help="for the models and runs")
    return parser


def random_model(work: Path, size: str, layers: int | None = None) -> Path:
    """Written once, by a process of its own: on Linux a child's peak memory starts at its parent's."""
    folder = work / (f"{size}-{layers}-layers" if layers else size)
    if not (folder / "config.json").exists():
        command = [sys.executable, "-m", "benchmarks.random_model", size, str(folder)]
        subprocess.run(command + (["--layers", str(layers)] if layers else []), cwd=ROOT, check=True)
    return folder


def one_song(work: Path, seconds: int) -> Path:
    return write_songs(work / f"song-{seconds}s", [seconds * FRAMES_PER_SECOND], 2048, LIVE_ROWS)


def unequal_songs(work: Path, seconds: int, count: int = SONGS_AN_UPDATE) -> Path:
    """From 7/8 to 9/8 of that length, or wider so that no two are equal. Odd sizes show what round ones hide."""
    spread = max(1 / 4, 4 * count / (seconds * FRAMES_PER_SECOND))
    shares = [1 + spread * (number / (count - 1) - 1 / 2) for number in range(count)]
    frames = [round(share * seconds * FRAMES_PER_SECOND / 4) * 4 + 1 for share in shares]
    return write_songs(work / f"{count}-songs-{seconds}s", frames, 2048, LIVE_ROWS)


def measured(command: list[str]) -> tuple[str, float, float]:
    """A command's output, its seconds and its peak resident GiB, which is NaN on Windows."""
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout
        output, peak = process.stdout.read(), float("nan")
        if sys.platform != "win32":
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    return output, time.perf_counter() - started, peak


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    return f"{name}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}"
