"""Train LoRA, DoRA and LoKr adapters for ACE-Step 1.5."""

from .acestep_lora import (
    InputError,
    RunError,
    StepResult,
    TrainConfig,
    Trainer,
    TrainResult,
    __version__,
    load_adapter,
    load_decoder,
    train,
)

__all__ = [
    "InputError",
    "RunError",
    "StepResult",
    "TrainConfig",
    "TrainResult",
    "Trainer",
    "__version__",
    "load_adapter",
    "load_decoder",
    "train",
]
