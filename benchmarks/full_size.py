"""Runs the real command on a full-size random model, and prints its step time and peak memory, load and save included.

Flags that this script does not know go to the command, such as --gradient-checkpointing or --quantize int8.
"""

import re

from acestep_lora.run_folder import read_history

from .common import COMMAND, benchmark_parser, measured, one_song, random_model


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--size", choices=["2b", "xl"], default="2b")
    parser.add_argument("--model-layers", type=int, help="fewer than the real model has")
    parser.add_argument("--seconds", type=int, default=240)
    parser.add_argument(
        "--steps", type=int, default=3, help="at least 2, since the optimizer's state comes with step 1"
    )
    options, flags = parser.parse_known_args()
    work = options.work_dir
    model = random_model(work, options.size, options.model_layers)
    command = [*COMMAND, "--tensor-dir", one_song(work, options.seconds), "--model", model]
    command += ["--output-dir", work / "run", "--overwrite", "--precision", "bf16", "--max-steps", options.steps]
    command += ["--verbose", *flags]
    output, seconds, peak = measured([str(word) for word in command])
    print(f"{options.size}, {options.seconds} s, {' '.join(flags) or 'default flags'}")
    print(*re.findall(r"Memory: .*|The adapter has [\d,]+ parameters", output), sep="\n")
    steps = ", ".join(f"{line['seconds']:.1f}" for line in read_history(work / "run") if "loss" in line)
    print(f"seconds a step: {steps}; in all: {seconds:.0f}; peak resident memory: {peak:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
