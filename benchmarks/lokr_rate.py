"""Held-out loss for each LoKr learning rate, beside LoRA at its default, at the real attention width.

The best rate depends on the sizes of the factors, so the attention layers have the 2B model's. The rest is cut
down to fit a CPU: two layers, a narrow MLP, random weights and short synthetic songs.
"""

import contextlib
import io

from acestep_lora import RunError, TrainConfig, load_decoder, train
from acestep_lora.tools.synthetic import REAL_2B, write_model, write_songs

from .common import benchmark_parser


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1])
    options = parser.parse_args()
    work = options.work_dir / "lokr_rate"
    decoder = load_decoder(write_model(work / "model", REAL_2B | {"num_hidden_layers": 2, "intermediate_size": 1024}))
    songs = write_songs(work / "songs", [50] * 20, 2048)
    print("| Adapter | Rate | Held-out loss | Base model's | Largest gradient norm |\n" + "|---" * 5 + "|")
    for adapter_type, rate in [("lora", 1e-4), *(("lokr", rate) for rate in options.rates)]:
        settings: dict = {
            "adapter_type": adapter_type,
            "lr": rate,
            "max_steps": options.steps,
            "val_every": options.steps,
        }
        settings |= {
            "batch_size": 2,
            "gradient_accumulation": 1,
            "val_split": 0.2,
            "precision": "fp32",
            "save_every": 999,
        }
        events: list[dict] = []
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                config = TrainConfig(tensor_dir=str(songs), output_dir=str(work / "run"), overwrite=True, **settings)
                train(config, decoder, listeners=[events.append])
        except RunError:
            print(f"| {adapter_type} | {rate:g} | diverged | | |", flush=True)
            continue
        last = [event for event in events if event["event"] == "validation"][-1]
        norm = max(event.get("grad_norm", 0) for event in events)
        print(
            f"| {adapter_type} | {rate:g} | {last['val_loss']:.3f} | {last['base_val_loss']:.3f} | {norm:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
