"""Where a run stands, for `inspect`."""

import contextlib
from pathlib import Path
from statistics import fmean
from typing import Any

from ...checkpoint import read_adapter
from ...console import InputError
from ...run_folder import checkpoints_in, read_checkpoint, step_of
from .history import History
from .verdict import advice, verdict


def describe_run(folder: Path) -> dict[str, Any]:
    history = History.read(folder)
    resumable = []
    for path in checkpoints_in(folder):
        with contextlib.suppress(InputError):
            resumable.append(step_of(read_checkpoint(path).path))
    final_step = read_adapter(folder / "final").about.get("step") if (folder / "final").is_dir() else None
    best = min(history.validations, key=lambda validation: validation.loss, default=None)
    recent = history.steps[-20:]
    return {
        "kind": "run",
        "finished": final_step == history.step,
        "step": history.step,
        "total_steps": history.info["total_steps"],
        "epoch": recent[-1]["epoch"] if recent else 0,
        "base_model": history.info["base_model"]["name"],
        "song_count": len(history.info["songs"]),
        "recent_loss": fmean(line["loss"] for line in recent) if recent else None,
        "seconds_a_step": fmean(line["seconds"] for line in recent) if recent else None,
        "best": {"step": best.step, "val_loss": best.loss, "base_val_loss": best.base_loss} if best else None,
        "checkpoints": [step_of(path) for path in checkpoints_in(folder)],
        "resumable": resumable,
        "final_adapter_step": final_step,
        "verdict": verdict(history),
        "advice": advice(history),
    }
