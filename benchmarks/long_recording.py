"""Peak memory of `prepare --split` on a short recording and on a long one.

One convolution stands in for the VAE, which takes hours on a CPU and works in windows of a fixed size anyway.
The other models are tiny, so that whatever grows with the audio stands out.
"""

import argparse
import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import av
import numpy as np
from torch import nn

from acestep_lora.decoder import LATENT_CHANNELS
from acestep_lora.tools.audio import BYTES_A_SAMPLE, SAMPLE_RATE, SAMPLES_A_FRAME
from acestep_lora.tools.songs import encoding, prepare
from acestep_lora.tools.synthetic import SMALL, write_audio_models, write_model

from .common import benchmark_parser, measured

CD_RATE = 44_100
SECONDS_A_SONG = 230


def write_recording(path: Path, minutes: int) -> None:
    """Noise, with a second of silence between its songs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("flac", rate=CD_RATE, layout="stereo")
        for second in range(1, 60 * minutes + 1):
            level = 100 if second % SECONDS_A_SONG else 0
            samples = generator.integers(-level, level, (1, 2 * CD_RATE), np.int16, endpoint=True)
            frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="stereo")
            frame.sample_rate = CD_RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def prepare_without_the_vae(arguments: list[str]) -> None:
    convolution = nn.Conv1d(2, LATENT_CHANNELS, SAMPLES_A_FRAME, stride=SAMPLES_A_FRAME)
    with mock.patch.object(encoding, "load_half", return_value=nn.Sequential(OrderedDict(conv1=convolution))):
        prepare.main(arguments)


def in_a_process(*words: object) -> tuple[str, float, float]:
    """On Linux a child's peak memory starts at its parent's, so the parent does no work itself."""
    return measured([sys.executable, "-m", "benchmarks.long_recording", *map(str, words)])


def compare(work: Path, lengths: list[int]) -> None:
    shutil.rmtree(work, ignore_errors=True)
    in_a_process("--write-models", work)
    peaks = []
    for minutes in lengths:
        songs = work / f"{minutes}-minutes"
        write_recording(songs / "set.flac", minutes)
        command = ["--prepare", songs, "--split", 240, "--caption", "noise", "--instrumental", "--device", "cpu"]
        command += ["--tensor-dir", work / f"{minutes}-tensors", "--checkpoint-dir", work]
        _, _, dry_peak = in_a_process(*command, "--dry-run")
        output, _, peak = in_a_process(*command)
        peaks.append(peak)
        decoded = minutes * 60 * SAMPLE_RATE * BYTES_A_SAMPLE / 2**30
        print(output.splitlines()[-1])
        print(
            f"{minutes} minutes ({decoded:.2f} GiB decoded): peak resident memory {peak:.2f} GiB, "
            f"{peak / peaks[0]:.2f} times the first; a dry run {dry_peak:.2f} GiB",
            flush=True,
        )


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--minutes", type=int, nargs="+", default=[12, 120])
    parser.add_argument("--write-models", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--prepare", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write_models:
        write_model(options.write_models / "acestep-v15-turbo", SMALL)
        write_audio_models(options.write_models)
    elif options.prepare:
        prepare_without_the_vae(options.prepare)
    else:
        compare(options.work_dir / "long_recording", options.minutes)


if __name__ == "__main__":
    main()
