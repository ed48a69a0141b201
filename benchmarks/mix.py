"""Mixes random adapters of XL's size with the real command, and prints its peak memory and time.

The DoRA needs a base model. To spare 18 GiB of disk it adapts only the first layers, of a model that has no more.
`mix` holds one of the base's weights at a time, so only the time grows with their number.
"""

import multiprocessing
import shutil
from pathlib import Path

import torch

from acestep_lora.checkpoint import AdapterWeights, write_adapter
from acestep_lora.injection import layer_number
from acestep_lora.settings import ADAPTER_SHAPE, OPTIONS
from acestep_lora.tools.adapters.facts import published_shapes
from acestep_lora.tools.synthetic import REAL_XL

from .common import COMMAND, benchmark_parser, hardware, measured, random_model

ALL_LAYERS = REAL_XL["num_hidden_layers"]


def write_random(folder: Path, kind: str, rank: int, with_mlp: bool, layers: int) -> None:
    modules = {}
    for name, shape in published_shapes()["XL"].items():
        if layer_number(name) not in range(layers) or (".mlp." in name and not with_mlp):
            continue
        rows, columns = shape
        if kind == "lokr":
            sizes = {"lokr_w1": (32, 32), "lokr_w2": (rows // 32, columns // 32)}
        else:
            sizes = {"lora_A": (rank, columns), "lora_B": (rows, rank)}
        modules[name] = {part: torch.randn(size) / 100 for part, size in sizes.items()}
        if kind == "dora":
            modules[name]["dora_scale"] = 1 + torch.randn(rows, 1) / 100
    settings = {name: OPTIONS[name].default for name in ADAPTER_SHAPE["lokr"]} if kind == "lokr" else {"rank": rank}
    write_adapter(folder, AdapterWeights({"adapter_type": kind, **settings}, modules))


def random_adapter(work: Path, kind: str, rank: int, with_mlp: bool, layers: int = ALL_LAYERS) -> Path:
    """Written by a process of its own: on Linux a child's peak memory starts at its parent's."""
    folder = work / f"xl-{kind}-{rank}-{'mlp' if with_mlp else 'attention'}-{layers}"
    if not folder.exists():
        arguments = (folder, kind, rank, with_mlp, layers)
        writer = multiprocessing.get_context("spawn").Process(target=write_random, args=arguments)
        writer.start()
        writer.join()
    return folder


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--layers", type=int, default=2, help="that the DoRA and the LoKr adapt (default: 2)")
    options = parser.parse_args()
    work = options.work_dir
    attention_only = random_adapter(work, "lora", 64, with_mlp=False)
    with_mlp = random_adapter(work, "lora", 64, with_mlp=True)
    large = random_adapter(work, "lora", 128, with_mlp=True)
    dora = random_adapter(work, "dora", 64, with_mlp=True, layers=options.layers)
    lokr = random_adapter(work, "lokr", 64, with_mlp=True, layers=options.layers)
    model = random_model(work, "xl", options.layers)
    cases: dict[str, list[Path | str]] = {
        "two LoRAs of rank 64": [attention_only] * 2,
        "four of rank 64, with MLP targets": [with_mlp] * 4,
        "two of rank 128, with MLP targets": [large, large],
        f"a DoRA and a LoKr with MLP targets, {options.layers} layers": [dora, lokr, "--model", model],
    }
    print(hardware(torch.device("cpu")))
    for name, words in cases.items():
        output = work / "mixed"
        shutil.rmtree(output, ignore_errors=True)
        _, seconds, peak = measured([*COMMAND, "mix", "--output-dir", str(output), "--adapter", *map(str, words)])
        written = sum(file.stat().st_size for file in output.iterdir()) / 2**30
        print(f"{name}: peak resident memory {peak:.2f} GiB, {seconds:.0f} s, {written:.2f} GiB written", flush=True)


if __name__ == "__main__":
    main()
