"""This checkout against another on the CPU: the time of a step, the peak memory, and the time of a whole run.

Each round runs both commands, in random order, because a machine's speed drifts. Both train the same adapter at the
real 2B width, a 30 s clip an update, and save a checkpoint after each of two epochs.
"""

import random
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from acestep_lora.run_folder import read_history
from acestep_lora.runtime import CPU, choose_precision, user_path

from .common import ROOT, benchmark_parser, hardware, measured, random_model, unequal_songs

# Each setting whose default may differ between two checkouts is given.
FLAGS = "--no-target-mlp --lr 1e-4 --val-split 0 --gradient-accumulation 1 --epochs 2 --save-every 1 --device cpu"
TITLES = ("A step, s", "Peak resident memory, GiB", "A whole run, s")


class Cost(NamedTuple):
    step_seconds: float
    peak_gib: float
    run_seconds: float  # from the command's start to its exit


def measure(checkout: Path, flags: list[str], run: Path) -> Cost:
    command = [sys.executable, str(checkout / "acestep_lora.py"), *flags, "--output-dir", str(run), "--overwrite"]
    _, run_seconds, peak_gib = measured(command)
    steps = [line["seconds"] for line in read_history(run) if "loss" in line]
    return Cost(median(steps[1:]), peak_gib, run_seconds)  # the first step warms up


def print_table(rounds: list[tuple[Cost, Cost]]) -> None:
    print(f"| Median of {len(rounds)} rounds | This checkout | The other | This / the other | Least and most ratio |")
    print("|---|---|---|---|---|")
    for column, title in enumerate(TITLES):
        ours = [cost[column] for cost, _ in rounds]
        theirs = [cost[column] for _, cost in rounds]
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {title} | {median(ours):.2f} | {median(theirs):.2f} | {median(ratios):.2f} | {spread} |")


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("other", type=user_path, help="another checkout of this project")
    parser.add_argument("--minutes", type=float, default=5, help="no round starts that would end later, but the first")
    parser.add_argument("--layers", type=int, default=2, help="two hold one of each kind of attention")
    parser.add_argument("--seconds", type=int, default=30, help="of a clip")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    if not (options.other / "acestep_lora.py").is_file():
        parser.error(f"{options.other} has no acestep_lora.py; give the folder of a checkout")
    work = options.work_dir
    precision, _ = choose_precision(options.precision, CPU)
    flags = [*FLAGS.split(), "--precision", precision, "--model", str(random_model(work, "2b", options.layers))]
    flags += ["--tensor-dir", str(unequal_songs(work, options.seconds))]
    print(f"{hardware(CPU)}; {precision}; {options.layers} layers; clips of {options.seconds} s\n", flush=True)

    checkouts = {"this": ROOT, "other": options.other}
    rounds: list[tuple[Cost, Cost]] = []
    started = time.monotonic()
    next_end = 0.0
    while not rounds or next_end < 60 * options.minutes:
        costs = {}
        for side in random.sample(list(checkouts), 2):
            costs[side] = measure(checkouts[side], flags, work / f"paired_{side}")
            print(f"{side}: {', '.join(f'{value:.2f}' for value in costs[side])}", file=sys.stderr)
        rounds.append((costs["this"], costs["other"]))
        next_end = (time.monotonic() - started) / len(rounds) * (len(rounds) + 1)
    print_table(rounds)


if __name__ == "__main__":
    main()
