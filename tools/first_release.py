"""The first release did not record which settings a run worked out by itself, so they are guessed from their values."""

from ..cli import INPUT_PATHS, Settings
from ..console import say
from ..options import flag

DEFAULT_RATES = {"lora": [1e-4], "dora": [1e-4], "lokr": [1e-2, 1e-3]}
DEFAULT_TIMES = [("discrete", 0), ("continuous", 0.15)]  # each mode with its condition dropout
BEHIND_VAL_EVERY = {"val_split", "tensor_dir", "batch_size", "gradient_accumulation", "noise_draws"}


def outdated_defaults(stored: Settings, flags: Settings) -> list[str]:
    """The stored settings that look like defaults, and that follow from something which the flags change."""
    changed = {name for name, value in flags.items() if value != stored.get(name)}
    if "resume_from" in flags and "output_dir" not in flags:
        changed -= set(INPUT_PATHS)  # a run resumes only with the same inputs, so these have merely moved
    outdated = []
    has_default_rate = stored.get("lr") in DEFAULT_RATES[stored.get("adapter_type", "lora")]
    if has_default_rate and changed & {"adapter_type", "init_from"}:
        outdated.append("lr")
    if (stored.get("timestep_mode"), stored.get("cfg_ratio")) in DEFAULT_TIMES and "model" in changed:
        outdated += ["timestep_mode", "cfg_ratio"]
    if stored.get("val_every") and changed & BEHIND_VAL_EVERY:
        outdated.append("val_every")
    outdated = [name for name in outdated if name not in flags]
    if outdated:
        values = ", ".join(f"{flag(name)} {stored[name]}" for name in outdated)
        say(f"Note: working out again what looks like a default of the stored run: {values}. A flag would keep it")
    return outdated
