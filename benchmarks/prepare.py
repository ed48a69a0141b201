"""Time and peak memory of preparing one song with full-length lyrics, at the real sizes on random weights."""

import shutil
import subprocess
import sys

import torch

from acestep_lora.tools.audio import SAMPLE_RATE
from acestep_lora.tools.sound.wav import write_wav

from .common import COMMAND, ROOT, benchmark_parser, measured, random_model


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=240)
    options, flags = parser.parse_known_args()
    work = options.work_dir
    if not (work / "vae").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.random_model", "audio", str(work)], cwd=ROOT, check=True)
    write_wav(work / "audio" / "song.wav", torch.randn(2, options.seconds * SAMPLE_RATE))
    (work / "audio" / "song.lyrics.txt").write_text("la " * 660)
    shutil.rmtree(work / "prepared", ignore_errors=True)
    command = [*COMMAND, "prepare", work / "audio", "--tensor-dir", work / "prepared", "--checkpoint-dir", work]
    command += ["--model", random_model(work, "2b"), *flags]
    _, seconds, peak = measured([str(word) for word in [*command, "--dry-run"]])
    print(f"a dry run: {seconds:.0f} s, peak resident memory {peak:.2f} GiB", flush=True)
    for what, caption in ((f"a {options.seconds} s song", "noise"), ("a caption edit", "hiss"), ("no change", "hiss")):
        (work / "audio" / "song.caption.txt").write_text(caption)
        _, seconds, peak = measured([str(word) for word in command])
        print(f"{what}: {seconds:.0f} s, peak resident memory {peak:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
