"""What this folder replaces in the trainer, which finds this file by its name."""

from .adapters.reading import read_adapter, read_initial_adapter
from .commands import run_line
from .listeners import listeners_for
from .models import find_model_to_train
from .readers import being_read

HOOKS = {
    "find_model": find_model_to_train,
    "read_adapter": read_adapter,
    "read_initial_adapter": read_initial_adapter,
    "hold_songs": being_read,
    "listeners_for": listeners_for,
    "updates_export": True,
    "run_line": run_line,
}
