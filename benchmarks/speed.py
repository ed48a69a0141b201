"""This trainer against the official recipe, each in a process of its own, at the real 2B width."""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from acestep_lora import TrainConfig, train
from acestep_lora.base_model import find_model
from acestep_lora.decoder import FRAMES_PER_SECOND, ModelConfig
from acestep_lora.device import DTYPES, choose_device, choose_precision

from . import baseline
from .common import LIVE_ROWS, benchmark_parser, hardware, measured, one_song, random_model

# Each comparison's checkpointing, for us and for the baseline. None is our default plan.
COMPARISONS = {"defaults": (None, True), "off": (False, False), "on": (True, True)}


def needed_flops(config: ModelConfig, seconds: int) -> float:
    """Of the frozen model's forward and backward pass, without recomputing, padded rows or the adapter."""
    tokens = seconds * FRAMES_PER_SECOND // config.patch_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    products = config.hidden_size * (
        tokens * (4 * queries + 2 * keys + 3 * config.intermediate_size) + LIVE_ROWS * 2 * keys
    )
    seen = (tokens + min(tokens, 2 * config.sliding_window + 1)) / 2 + LIVE_ROWS
    return config.num_hidden_layers * (4 * products + 12 * tokens * seen * queries)


def matmul_flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size, repeats, best = (2048, 1, 0.0) if device.type == "cpu" else (8192, 10, 0.0)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    for _ in range(20):
        started = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product[0, 0].item()
        best = max(best, 2 * size**3 * repeats / (time.perf_counter() - started))
    return best


def our_step_seconds(job: dict[str, Any]) -> list[float]:
    events: list[dict] = []
    settings = {
        name: job[name] for name in ("tensor_dir", "model", "output_dir", "adapter_type", "device", "precision")
    }
    config = TrainConfig(
        **settings, max_steps=job["steps"], gradient_checkpointing=job["checkpointing"], overwrite=True
    )
    config.compile, config.save_every = job["compile"], job["steps"]
    train(config, listeners=[events.append])
    return [event["seconds"] for event in events if event["event"] == "step"]


def work(job: dict[str, Any]) -> None:
    device = choose_device(job["device"])
    with torch.profiler.profile() if job["profile"] else contextlib.nullcontext() as profile:
        if job["ours"]:
            seconds = our_step_seconds(job)
        else:
            song, config = next(Path(job["tensor_dir"]).glob("*.pt")), find_model(job["model"]).config
            how = job["adapter_type"], job["checkpointing"], job["steps"], device, DTYPES[job["precision"]]
            seconds = baseline.step_seconds(config, song, *how)
    if profile:
        order = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=15), file=sys.stderr)
    peak = torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None
    print(json.dumps({"seconds": statistics.median(seconds[1:]), "peak": peak}))


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--layers", type=int, default=4, help="24 is the whole model")
    parser.add_argument("--seconds", type=int, nargs="+", default=[30, 240])
    parser.add_argument("--adapters", nargs="+", choices=["lora", "lokr"], default=["lora", "lokr"])
    parser.add_argument("--compare", nargs="+", choices=COMPARISONS, default=list(COMPARISONS), help="checkpointing")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up; the median counts")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true", help="compile our side")
    parser.add_argument("--profile", action="store_true", help="also print each side's costliest operations")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return work(options.job)

    folder, device = options.work_dir, choose_device(options.device)
    precision, _ = choose_precision(options.precision, device)
    model = random_model(folder, "2b", None if options.layers == 24 else options.layers)
    rate = matmul_flops_per_second(device, DTYPES[precision])
    print(f"{hardware(device)}; {precision}; {options.layers} layers; matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    print(
        "| Song | Adapter | Checkpointing | Ours: s a song, GiB, share of rate | Baseline | Speed-up |\n"
        + "|---" * 6
        + "|"
    )
    common = {
        "model": str(model),
        "output_dir": str(folder / "speed_run"),
        "device": options.device,
        "precision": precision,
    }
    common |= {"steps": options.steps + 1, "compile": options.compile, "profile": options.profile}
    for seconds, adapter_type in itertools.product(options.seconds, options.adapters):
        case = common | {"tensor_dir": str(one_song(folder, seconds)), "adapter_type": adapter_type}
        flops, results = needed_flops(find_model(str(model)).config, seconds), {}
        for name in options.compare:
            sides = list(zip((True, False), COMPARISONS[name], strict=True))
            for ours, checkpointing in (side for side in sides if side not in results):
                job = json.dumps(case | {"ours": ours, "checkpointing": checkpointing})
                output, _, resident = measured([sys.executable, "-m", "benchmarks.speed", "--job", job])
                result = json.loads(output.splitlines()[-1])
                results[ours, checkpointing] = result["seconds"], result["peak"] or resident
            cells = [
                f"{took:.3g} s, {peak:.1f} GiB, {flops / took / rate:.0%}"
                for took, peak in map(results.__getitem__, sides)
            ]
            ratio = results[sides[1]][0] / results[sides[0]][0]
            print(f"| {seconds} s | {adapter_type} | {name} | {' | '.join(cells)} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
