"""What attention by plain products is worth on a CPU: the time of an update without it, over the time with it.

The two sides take turns within one run, because a machine's speed drifts by more than this path gains.
"""

import contextlib
import io
import statistics

from acestep_lora import TrainConfig, fast, train
from acestep_lora.acestep_lora import Event
from acestep_lora.settings import cpu_has_native_bf16

from .common import benchmark_parser, one_song, random_model


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if not cpu_has_native_bf16():
        parser.error("this path is used only on a CPU with native bf16")
    config = TrainConfig(
        tensor_dir=str(one_song(options.work_dir, options.seconds)),
        model=str(random_model(options.work_dir, "2b", 4)),
        output_dir=str(options.work_dir / "run"),
        overwrite=True,
        device="cpu",
        max_steps=2 + 2 * options.rounds,
        save_every=10**6,
    )
    few_keys = fast.FEW_KEYS
    seconds = []

    def take_turns(event: Event) -> None:
        if event["event"] == "step":
            seconds.append(event["seconds"])
            fast.FEW_KEYS = 0 if event["step"] % 2 else few_keys

    with contextlib.redirect_stdout(io.StringIO()):
        train(config, listeners=[take_turns])
    # The first round warms up.
    ratios = [without / with_it for with_it, without in zip(seconds[2::2], seconds[3::2], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)
    print(f"attention by plain products: {median:.2f}x; the middle half of the rounds: {low:.2f}x to {high:.2f}x")


if __name__ == "__main__":
    main()
