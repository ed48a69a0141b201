"""What each path that helps only a CPU is worth: the time of an update without it, over the time with it."""

import contextlib
import io
import statistics
from unittest.mock import patch

from acestep_lora import TrainConfig, train
from acestep_lora.device import cpu_has_native_bf16

from .common import benchmark_parser, random_model, unequal_songs


def update_seconds(config: TrainConfig) -> float:
    events: list[dict] = []
    with contextlib.redirect_stdout(io.StringIO()):
        train(config, listeners=[events.append])
    return statistics.median(event["seconds"] for event in events if event["event"] == "step" and event["step"] > 1)


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--updates", type=int, default=3)
    options = parser.parse_args()
    config = TrainConfig(
        tensor_dir=str(unequal_songs(options.work_dir, options.seconds)),
        model=str(random_model(options.work_dir, "2b", 4)),
        output_dir=str(options.work_dir / "run"),
        overwrite=True,
        device="cpu",
        max_steps=options.updates + 1,
    )
    # This one goes first, because glibc does not tune itself again once its thresholds have been set.
    with patch("acestep_lora.memory.freed_pages_kept", contextlib.nullcontext):
        without_kept_pages = update_seconds(config)
    with_all = update_seconds(config)
    print(f"keeping glibc's freed pages: {without_kept_pages / with_all:.2f}x")
    if not cpu_has_native_bf16():
        print("attention by plain products: not used, since this CPU has no native bf16")
        return
    with patch("acestep_lora.fast.FEW_KEYS", 0):
        print(f"attention by plain products: {update_seconds(config) / with_all:.2f}x")


if __name__ == "__main__":
    main()
