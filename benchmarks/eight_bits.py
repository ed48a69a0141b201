"""What int8 weights cost in output error, and what adamw8bit saves, on the full-size 2B model with random weights."""

import torch

from acestep_lora import TrainConfig
from acestep_lora.acestep_lora import make_optimizer
from acestep_lora.data import unpadded_tensors
from acestep_lora.injection import choose_targets, injected
from acestep_lora.runtime import CPU
from acestep_lora.settings import Facts, resolve
from acestep_lora.speed.kernels import relative_distance
from acestep_lora.speed.loading import load_packed
from acestep_lora.tools.models import find_model, use_fast_kernels

from .common import benchmark_parser, one_song, random_model


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    options = parser.parse_args()
    work = options.work_dir
    source = find_model(str(random_model(work, "2b", options.layers)))
    latents, context, condition = unpadded_tensors(torch.load(next(one_song(work, 30).glob("*.pt"))))
    noisy = (latents + torch.randn(latents.shape, generator=torch.manual_seed(0))) / 2
    outputs = {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16), ("int8", torch.bfloat16)):
        model = load_packed(source, CPU, dtype, int8=name == "int8", offloaded=0)
        use_fast_kernels(model.decoder)
        outputs[name] = model.velocity(noisy[None], torch.tensor([0.5]), context[None], [condition])
    for name, truth in (("int8", "bf16"), ("int8", "fp32"), ("bf16", "fp32")):
        print(f"{name} against {truth}: relative L2 error {relative_distance(outputs[name], outputs[truth]):.2%}")

    config = resolve(TrainConfig(), Facts())
    with injected(model.decoder, choose_targets(model.decoder, config), config) as adapter:
        adapter.gradient.fill_(1)
    for config.optimizer_type in ("adamw", "adamw8bit"):
        optimizer = make_optimizer(adapter.weights, config)
        optimizer.step()
        values = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
        print(f"{config.optimizer_type}: {sum(value.nbytes for value in values) / 2**20:.0f} MiB of state")


if __name__ == "__main__":
    main()
