"""Kills, moves and interrupts a run at random moments, resumes it each time, and compares it with an unbroken run.

On Windows or under Wine, --scanner also holds each new file of that run open, as a virus scanner does.
"""

import argparse
import contextlib
import io
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from acestep_lora import train
from acestep_lora.checkpoint import UNFINISHED
from acestep_lora.run_folder import Event, checkpoints_in, read_history
from acestep_lora.runtime import retry_if_locked
from acestep_lora.settings import CONFIG_FILE, parse_flags
from acestep_lora.tools.synthetic import SMALL, write_model, write_songs

from .common import COMMAND, benchmark_parser

FLAGS = (
    "--device cpu --rank 4 --alpha 7 --lr 3e-3 --gradient-accumulation 2 --val-split 0.2 --val-every 3 "
    "--ema-decay 0.9 --save-every-steps 2 --keep-last 2 --log-every 1"
)
STEPS_A_SITTING = 4  # at most, before the blow is dealt
SPARE_STEPS = 4  # that a sitting may make while the blow is on its way


def results(run: Path) -> dict[str, object]:
    folders = [run / "best", run / "final", checkpoints_in(run)[-1]]
    paths = [path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()]
    files: dict[str, object] = {path.relative_to(run).as_posix(): path.read_bytes() for path in paths}
    files["metrics.jsonl"] = [line | {"seconds": 0} for line in read_history(run)]
    return files


@contextlib.contextmanager
def scanner(folder: Path, seconds: float) -> Iterator[list[str]]:
    """Opens each file that appears in the folder, and lets others read and write it, but neither rename nor delete it.

    Yields the paths that it has held. A file that is renamed or replaced is new again.
    """
    held: list[str] = []
    is_done = threading.Event()

    def scan() -> None:
        seen: set[tuple[str, int]] = set()
        while not is_done.wait(0.01):
            for path in (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names):
                with contextlib.suppress(OSError):  # it is gone already
                    identity = (path, os.stat(path).st_ino)
                    if identity not in seen:
                        threading.Timer(seconds, os.close, [os.open(path, os.O_RDONLY)]).start()
                        seen.add(identity)
                        held.append(path)

    thread = threading.Thread(target=scan)
    thread.start()
    try:
        yield held
    finally:
        is_done.set()
        thread.join()
        time.sleep(seconds)


def kill(words: list[str], steps: int, wait: Callable[[], None]) -> None:
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE) as process:
        assert process.stdout
        step_lines = (line for line in process.stdout if b": loss " in line)
        for _ in range(steps):
            next(step_lines, None)
        wait()
        if process.poll() is not None:
            sys.exit(f"the run ended by itself, with status {process.returncode}")
        process.kill()


def wait_for_a_save(run: Path) -> None:
    """A save is too short to be met often by chance. This gives up once a whole one has slipped past."""
    newest = checkpoints_in(run)[-1:]
    deadline = time.monotonic() + 60  # in case the run has died
    while checkpoints_in(run)[-1:] == newest and time.monotonic() < deadline:
        if any(run.glob(f"checkpoints/*{UNFINISHED}")):
            return


def interrupt(words: list[str], steps: int, delay: float) -> None:
    """As a notebook's stop button does, inside train()."""
    button = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
    seen = []

    def count_steps(event: Event) -> None:
        if event["event"] == "step":
            seen.append(event["step"])
            if len(seen) == steps:
                button.start()

    with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(io.StringIO()):
        train(parse_flags(words), listeners=[count_steps])
        button.cancel()
        sys.exit("the run ended by itself")


def soak(first_words: list[str], folder: Path, options: argparse.Namespace, step_seconds: float) -> Path:
    """Returns where the run lies in the end. It is moved only between sittings, since a move would stop it."""
    rng = random.Random(options.seed)
    run = folder / "moved_0"
    words = [*first_words, "--output-dir", str(run)]
    kills_in_a_save = 0
    for number in range(1, options.kills + 1):
        wait_a_while = partial(time.sleep, rng.uniform(0, 3 * step_seconds))
        kill(words, rng.randint(1, STEPS_A_SITTING), wait_a_while if number % 2 else partial(wait_for_a_save, run))
        kills_in_a_save += any(run.rglob(f"*{UNFINISHED}"))
        run = retry_if_locked(run.rename, folder / f"moved_{number}")
        words = ["--config", str(run / CONFIG_FILE), "--resume-from", "latest"]
        for _ in range(options.interrupts):
            interrupt(words, rng.randint(1, STEPS_A_SITTING), rng.uniform(0, 3 * step_seconds))
    subprocess.run([*COMMAND, *words], check=True, stdout=subprocess.DEVNULL)
    interrupts = options.kills * options.interrupts
    print(f"{options.kills} kills and moves ({kills_in_a_save} during a save), {interrupts} interrupts")
    return run


def main() -> int:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--interrupts", type=int, default=3, help="after each kill")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scanner", type=float, metavar="SECONDS", help="hold each new file for so long, such as 0.3")
    options, flags = parser.parse_known_args()
    if options.scanner and os.name != "nt":
        parser.error("--scanner needs Windows or Wine; elsewhere an open file is in nobody's way")
    work = options.work_dir / "soak"
    shutil.rmtree(work, ignore_errors=True)
    total_steps = (STEPS_A_SITTING + SPARE_STEPS) * options.kills * (1 + options.interrupts)
    first_words = [*FLAGS.split(), *flags, "--max-steps", str(total_steps)]
    first_words += ["--model", str(write_model(work / "model", SMALL))]
    first_words += ["--tensor-dir", str(write_songs(work / "songs", [30, 41, 30, 56, 23, 64], 64))]

    subprocess.run([*COMMAND, *first_words, "--output-dir", work / "unbroken"], check=True, stdout=subprocess.DEVNULL)
    step_seconds = sum(line.get("seconds", 0) for line in read_history(work / "unbroken")) / total_steps

    disturbed = work / "disturbed"
    with contextlib.ExitStack() as undo:
        held = undo.enter_context(scanner(disturbed, options.scanner)) if options.scanner else []
        run = soak(first_words, disturbed, options, step_seconds)
    if options.scanner:
        print(f"{len(held)} new files were held for {options.scanner} s each")

    expected = results(work / "unbroken")
    actual = results(run)
    different = sorted(name for name in expected | actual if expected.get(name) != actual.get(name))
    print(f"DIFFERENT: {', '.join(different)}" if different else f"bit-identical: {', '.join(expected)}")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
