"""This trainer against the official recipe at the real 2B width, with four songs an update.

It needs only the trainer's own packages, and diffusers for the baseline. Every side runs in a process of its own.
"""

import argparse
import functools
import importlib.util
import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from acestep_lora.decoder import FRAMES_PER_SECOND
from acestep_lora.run_folder import read_history
from acestep_lora.runtime import choose_device, choose_precision

from .common import ROOT, SONGS_AN_UPDATE, benchmark_parser, hardware, measured, random_model, unequal_songs


class Case(NamedTuple):
    seconds: int
    adapter_type: str = "lora"
    flags: str = ""
    songs: int = SONGS_AN_UPDATE
    chunk_seconds: int = 0  # ours then takes the chunks of an update as one batch
    target_mlp: bool = False  # the official recipe's adapter is always on q, k, v and o alone

    def __str__(self) -> str:
        chunks = f" in batched {self.chunk_seconds} s chunks" if self.chunk_seconds else ""
        targets = " (ours also on the MLP, the default)" if self.target_mlp else ""
        return f"{self.songs} songs of {self.seconds} s{chunks}, {self.adapter_type}{targets} {self.flags}".strip()


class Cost(NamedTuple):
    seconds_a_song: float
    gib: float  # reserved on a GPU, resident on a CPU

    def __str__(self) -> str:
        return f"{1000 * self.seconds_a_song:,.0f} ms, {self.gib:.1f} GiB"


CASES = {
    "clips": Case(30),
    "default-clips": Case(30, target_mlp=True),
    "chunks": Case(240, songs=20, chunk_seconds=30),
    "songs": Case(240),
    "default": Case(240, target_mlp=True),
    "twenty": Case(240, songs=20),
    "many": Case(240, songs=500),
    "lokr": Case(240, "lokr"),
    "compiled": Case(240, flags="--compile"),
    "checkpointed": Case(240, flags="--gradient-checkpointing"),
    "offloaded": Case(240, flags="--gradient-checkpointing --offload-layers 99"),
}
CPU_CASES = ["clips", "chunks", "songs", "default", "lokr", "checkpointed"]
UNVALIDATED_STEPS = 20  # a run of up to so many updates is too short to validate by default


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.work = options.work_dir
        self.device = choose_device(options.device)
        self.precision, _ = choose_precision(options.precision, self.device)
        self.layers = options.layers or (4 if self.device.type == "cpu" else 24)
        self.model = random_model(self.work, "2b", None if self.layers == 24 else self.layers)
        self.updates = options.updates
        self.run = self.work / "speed_run"
        self.baseline = functools.cache(self.measure_baseline)

    def command(self, songs: Path, flags: str) -> list[str]:
        words = [sys.executable, "-m", "benchmarks.peak", ROOT / "acestep_lora.py"]
        words += ["--tensor-dir", songs, "--model", self.model, "--verbose"]
        words += ["--output-dir", self.run, "--overwrite", "--device", self.device, "--precision", self.precision]
        return [str(word) for word in words] + flags.split()

    def trainer(self, case: Case) -> Cost:
        # On a GPU the first epoch meets every shape, and captures its graph.
        warm_up = 1 if self.device.type == "cpu" else case.songs // SONGS_AN_UPDATE
        steps = warm_up + max(self.updates, warm_up)
        flags = f"--adapter-type {case.adapter_type} --max-steps {steps} --save-every 999 --val-split 0 {case.flags}"
        flags += " --target-mlp" if case.target_mlp else " --no-target-mlp"
        if steps > UNVALIDATED_STEPS:
            flags += f" --val-every {steps}"  # after the last timed step
        if case.chunk_seconds:
            flags += f" --chunk-duration {case.chunk_seconds} --batch-size {SONGS_AN_UPDATE} --gradient-accumulation 1"
        output, _, gib = measured(self.command(unequal_songs(self.work, case.seconds, case.songs), flags))
        print(*re.findall(r"(?m)^(?:Memory:|That leaves|Speed:) .*", output), sep="\n", file=sys.stderr)
        if self.device.type != "cpu":
            peak = re.search(r"Reserved at most: (\S+) GiB", output)
            peak = peak or re.search(r"Measured peak .*: (\S+) GiB", output)
            gib = float(peak[1]) if peak else float("nan")
        seconds = [line["seconds"] for line in read_history(self.run) if "loss" in line]
        print(f"Warming up took {sum(seconds[:warm_up]):.0f} s", file=sys.stderr)
        return Cost(statistics.median(seconds[warm_up:]) / SONGS_AN_UPDATE, gib)

    def measure_baseline(self, case: Case, batch_size: int) -> Cost:
        songs = unequal_songs(self.work, case.seconds, case.songs)
        words = [sys.executable, "-m", "benchmarks.baseline", self.model, songs, case.adapter_type, batch_size]
        words += [case.chunk_seconds * FRAMES_PER_SECOND, 1 + self.updates, self.device, self.precision]
        output, _, resident_gib = measured([str(word) for word in words])
        result = json.loads(output.splitlines()[-1])
        return Cost(statistics.median(result["seconds"][1:]) / SONGS_AN_UPDATE, result["gib"] or resident_gib)

    def whole_run(self, seconds: int, epochs: int) -> str:
        """The default adapter, from start to exit: with loading, validation, two checkpoints, best/ and final/."""
        songs = unequal_songs(self.work, seconds, count=5 if self.device.type == "cpu" else 20)
        flags = f"--epochs {epochs} --save-every {epochs // 2} --val-split 0.1"
        _, total, _ = measured(self.command(songs, flags))
        steps = [line for line in read_history(self.run) if "loss" in line]
        songs_trained = sum(len(line["draws"]) for line in steps)
        updating = sum(line["seconds"] for line in steps)
        return (
            f"A whole run on {seconds} s songs, {songs_trained} passes: {total:.0f} s, or "
            f"{1000 * total / songs_trained:,.0f} ms a song; {updating / total:.0%} of it in updates"
        )


def two_digits(ratio: float) -> str:
    return f"{ratio:#.2g}".rstrip(".")


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, help="default: all that apply to the device")
    parser.add_argument("--layers", type=int, help="default: all 24 on a GPU, and 4 on a CPU")
    parser.add_argument("--updates", type=int, default=3, help="the least that are timed; the median counts")
    parser.add_argument("--epochs", type=int, help="of the whole run; 0 leaves it out (default: 20, or 2 on a CPU)")
    parser.add_argument("--no-baseline", action="store_true", help="leave the official recipe out")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    if not (options.no_baseline or importlib.util.find_spec("diffusers")):
        parser.error("the baseline needs diffusers; install it, or add --no-baseline")

    bench = Bench(options)
    on_cpu = bench.device.type == "cpu"
    print(f"{hardware(bench.device)}; {bench.precision}; {bench.layers} layers; time a song, and peak memory\n")
    columns = ["Case", "Ours"]
    columns += [] if options.no_baseline else ["Official recipe", "Speed-up"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in (CPU_CASES if on_cpu else CASES) if options.cases is None else options.cases:
        case = CASES[name]
        ours = bench.trainer(case)
        # The official default is one song a pass. A batch of chunks is also set against the same batch there.
        has_batched_row = case.chunk_seconds and not options.no_baseline
        for batch_size in (1, SONGS_AN_UPDATE) if has_batched_row else (1,):
            cells = [str(case) if batch_size == 1 else f"The same, official at a batch of {batch_size}", str(ours)]
            if not options.no_baseline:
                official = bench.baseline(case._replace(flags="", target_mlp=False), batch_size)
                cells += [str(official), f"{two_digits(official.seconds_a_song / ours.seconds_a_song)}x"]
            print(f"| {' | '.join(cells)} |", flush=True)
    epochs = (2 if on_cpu else 20) if options.epochs is None else options.epochs
    if epochs:
        print("\n" + bench.whole_run(30 if on_cpu else 240, max(2, epochs)))


if __name__ == "__main__":
    main()
