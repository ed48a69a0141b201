"""Kills a run at random moments, resumes it each time with the same command, and compares it with an unbroken run."""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from acestep_lora.files import UNFINISHED
from acestep_lora.run_folder import read_history
from acestep_lora.tools.synthetic import SMALL, write_model, write_songs

from .common import COMMAND, benchmark_parser

FLAGS = "--device cpu --rank 4 --alpha 7 --lr 3e-3 --gradient-accumulation 2 --val-split 0.2 --val-every 7"
FLAGS += " --ema-decay 0.9 --save-every-steps 1 --keep-last 2 --resume-from latest"
STEPS_A_KILL = 20


def results(run: Path) -> dict[str, object]:
    files = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in run.glob("[bf]*/*")}
    return files | {"metrics.jsonl": [line | {"seconds": 0} for line in read_history(run)]}


def main() -> int:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    work, rng = options.work_dir / "soak", random.Random(options.seed)
    shutil.rmtree(work, ignore_errors=True)
    command = [*COMMAND, *FLAGS.split(), *flags, "--max-steps", str(STEPS_A_KILL * options.kills)]
    command += ["--model", str(write_model(work / "model", SMALL))]
    command += ["--tensor-dir", str(write_songs(work / "songs", [30, 41, 30, 56, 23, 64], 64)), "--output-dir"]

    started = time.perf_counter()
    subprocess.run([*command, str(work / "unbroken")], check=True, stdout=subprocess.DEVNULL)
    step_seconds, in_a_save = (time.perf_counter() - started) / (STEPS_A_KILL * options.kills), 0
    for kill in range(options.kills):
        with subprocess.Popen([*command, str(work / "killed")], stdout=subprocess.PIPE) as process:
            assert process.stdout
            # The memory plan is told just before the first change to the run's folder.
            next((line for line in process.stdout if line.startswith(b"Memory:")), None)
            time.sleep(rng.uniform(0, STEPS_A_KILL * step_seconds))
            if process.poll() is not None:
                sys.exit(f"the run ended by itself, with status {process.returncode}, before kill {kill + 1}")
            process.kill()
        in_a_save += any((work / "killed").rglob(f"*{UNFINISHED}"))
    subprocess.run([*command, str(work / "killed")], check=True, stdout=subprocess.DEVNULL)
    expected, actual = results(work / "unbroken"), results(work / "killed")
    different = [name for name in expected if expected[name] != actual.get(name)]
    print(f"{options.kills} kills, {in_a_save} of them in the middle of a save")
    print(f"DIFFERENT: {', '.join(different)}" if different else f"bit-identical: {', '.join(expected)}")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
