"""Compares adapter types, rates, min-SNR and int8 on a small model that has learned music. See docs/recipes.md.

Every adapter is on q, k, v and o alone.
Finished runs stay in the work folder and are not repeated, so the benchmark can be stopped and started again.
"""

import contextlib
import io
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from acestep_lora import TrainConfig, train
from acestep_lora.run_folder import read_history
from acestep_lora.runtime import user_path
from acestep_lora.tools.adapters.facts import root_mean_change
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import REAL_2B, write_model, write_songs

from .common import benchmark_parser

SEEDS = (1, 2, 3)
VALIDATIONS = 4
REAL_WIDTH_UPDATES = 50


@dataclass(frozen=True)
class Recipe:
    adapter_type: str
    lr: float
    loss_weighting: str = "none"
    quantize: str = "none"

    def __str__(self) -> str:
        extras = [extra for extra in (self.loss_weighting, self.quantize) if extra != "none"]
        return " ".join([self.adapter_type, f"{self.lr:g}", *extras])


REFERENCE_LORA = Recipe("lora", 1e-4)
LOKR_RECIPES = [Recipe("lokr", rate) for rate in (3e-4, 1e-3, 3e-3, 1e-2)]
RECIPES = [
    REFERENCE_LORA,
    *LOKR_RECIPES,
    Recipe("lora", 3e-4),
    Recipe("lora", 1e-3),
    Recipe("dora", 1e-4),
    Recipe("dora", 1e-3),
    Recipe("lora", 1e-4, loss_weighting="min_snr"),
    Recipe("lora", 1e-4, quantize="int8"),
]


def trained(folder: Path, recipe: Recipe, settings: dict[str, Any]) -> Path:
    """The folder of the finished run."""
    run = folder / str(recipe).replace(" ", "_")
    if not (run / "final").exists():
        common: dict[str, Any] = {"output_dir": run, "overwrite": True, "precision": "fp32", "save_every": 10**6}
        with contextlib.redirect_stdout(io.StringIO()):
            train(TrainConfig(gradient_accumulation=1, target_mlp=False, **common, **vars(recipe), **settings))
    return run


def size_of_change(run: Path) -> float:
    adapter = read_adapter(run / "final")
    return root_mean_change(adapter, list(adapter.modules))


def final_gain(run: Path) -> float:
    """In percent of the base model's held-out loss."""
    last = [line for line in read_history(run) if "val_loss" in line][-1]
    return 100 * (1 - last["val_loss"] / last["base_val_loss"])


def spread(values: list[float]) -> str:
    return f"{fmean(values):+.2f} ± {stdev(values):.2f}"


def compare_on_music(music: Path, work: Path, updates: int, songs_an_update: int, seconds: float) -> None:
    settings = {
        "model": music / "model",
        "tensor_dir": music / "tensors",
        "rank": 8,
        "alpha": 16,
        "max_steps": updates,
        "batch_size": songs_an_update,
        "chunk_duration": seconds,
        "val_split": 1 / 6,
        "val_every": max(1, updates // VALIDATIONS),
    }
    folder = work / f"{updates}x{songs_an_update}x{seconds:g}s"

    def runs_of(recipe: Recipe) -> list[Path]:
        return [trained(folder / f"seed_{seed}", recipe, settings | {"seed": seed}) for seed in SEEDS]

    print("| Recipe | Gain over the base, % | Beside LoRA at 1e-4 | Each seed | Size of change |")
    print("|---|---|---|---|---|")
    lora_runs = runs_of(REFERENCE_LORA)
    lora_change = fmean(map(size_of_change, lora_runs))
    for recipe in RECIPES:
        runs = runs_of(recipe)
        gains = [final_gain(run) for run in runs]
        # A seed decides the held-out songs and their noise, so runs of one seed are paired.
        leads = [gain - final_gain(lora_run) for gain, lora_run in zip(gains, lora_runs, strict=True)]
        each = ", ".join(f"{gain:+.2f}" for gain in gains)
        change = fmean(map(size_of_change, runs)) / lora_change
        print(f"| {recipe} | {spread(gains)} | {spread(leads)} | {each} | {change:.2f} |", flush=True)


def compare_at_real_width(work: Path) -> None:
    """The size of LoKr's factors follows from the width, and so does the change that a rate makes."""
    folder = work / "real_width"
    settings = {
        "model": write_model(folder / "model", REAL_2B | {"num_hidden_layers": 1, "intermediate_size": 256}),
        "tensor_dir": write_songs(folder / "songs", [50] * 20, REAL_2B["hidden_size"]),
        "max_steps": REAL_WIDTH_UPDATES,
        "val_split": 0,
    }
    print("| Recipe | RMS change a weight | Beside LoRA at 1e-4 |")
    print("|---|---|---|")
    lora_change = size_of_change(trained(folder, REFERENCE_LORA, settings))
    for recipe in [REFERENCE_LORA, *LOKR_RECIPES]:
        change = size_of_change(trained(folder, recipe, settings))
        print(f"| {recipe} | {change:.1e} | {change / lora_change:.2f} |", flush=True)


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument(
        "--music-dir", type=user_path, help="holds model/ and tensors/ (default: music/ in ACESTEP_REFERENCE_DIR)"
    )
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--songs-an-update", type=int, default=2)
    parser.add_argument("--chunk-duration", type=float, default=5)
    options = parser.parse_args()
    music = options.music_dir or user_path(os.environ.get("ACESTEP_REFERENCE_DIR", ".")) / "music"
    if not (music / "model").is_dir():
        parser.error(f"{music} holds no model/; give --music-dir, or set ACESTEP_REFERENCE_DIR")
    work = options.work_dir / "recipes"
    compare_at_real_width(work)
    print()
    compare_on_music(music, work, options.updates, options.songs_an_update, options.chunk_duration)


if __name__ == "__main__":
    main()
