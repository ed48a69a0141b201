"""What int8 weights cost in output error, and what adamw8bit saves, on the full-size 2B model with random weights."""

import torch

from acestep_lora import TrainConfig
from acestep_lora.base_model import empty_decoder, fill, find_model
from acestep_lora.data import live_tensors
from acestep_lora.device import work_dtype
from acestep_lora.injection import Adapter, choose_targets
from acestep_lora.model import Model
from acestep_lora.state import make_optimizer

from .common import benchmark_parser, one_song, random_model


def main() -> None:
    work, cpu = benchmark_parser(__doc__).parse_args().work_dir, torch.device("cpu")
    source = find_model(str(random_model(work, "2b")))
    latents, context, condition = live_tensors(torch.load(next(one_song(work, 30).glob("*.pt"))))
    noisy, outputs = (latents + torch.randn(latents.shape, generator=torch.manual_seed(0)))[None] / 2, {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16), ("int8", torch.bfloat16)):
        decoder = empty_decoder(source)
        fill(decoder, source, "decoder.", cpu, dtype, name == "int8", work_dtype(cpu, dtype))
        model = Model(decoder, None, "", cpu, dtype, dtype)
        outputs[name] = model.velocity(noisy, torch.tensor([0.5]), context[None], [condition])
    for name, truth in (("int8", "bf16"), ("int8", "fp32"), ("bf16", "fp32")):
        error = (outputs[name] - outputs[truth]).norm() / outputs[truth].norm()
        print(f"{name} against {truth}: relative L2 error {error:.2%}")

    config = TrainConfig(tensor_dir="unused", lr=1e-4)
    weights = list(Adapter(decoder, choose_targets(decoder, config), config).parameters.values())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for config.optimizer_type in ("adamw", "adamw8bit"):
        optimizer = make_optimizer(weights, config)
        optimizer.step()
        values = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
        print(f"{config.optimizer_type}: {sum(value.nbytes for value in values) / 2**20:.0f} MiB of state")


if __name__ == "__main__":
    main()
