"""Train LoRA, DoRA and LoKr adapters for ACE-Step 1.5."""

from .acestep_lora import InputError, RunError, TrainConfig, TrainResult, __version__, load_adapter, load_decoder, train

__all__ = [
    "InputError",
    "RunError",
    "TrainConfig",
    "TrainResult",
    "__version__",
    "load_adapter",
    "load_decoder",
    "train",
]
