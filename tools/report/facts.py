"""Where a run stands, for `inspect`."""

import contextlib
from pathlib import Path
from statistics import fmean
from typing import Any

from ...checkpoint import checkpoints_in, read_record, step_of
from ...settings import InputError
from .history import History, Validation, save_in
from .verdict import advice, planning, verdict


def losses_of(validation: Validation) -> dict[str, float]:
    facts = {"step": validation.step, "val_loss": validation.loss, "base_val_loss": validation.base_loss}
    if validation.hinted:
        facts |= {"hinted_val_loss": validation.hinted.loss, "hinted_base_val_loss": validation.hinted.base_loss}
    return facts


def describe_run(folder: Path) -> dict[str, Any]:
    history = History.read(folder)
    resumable = []
    for path in checkpoints_in(folder):
        with contextlib.suppress(InputError):
            resumable.append(read_record(path)["progress"]["step"])
    final_save = save_in(folder / "final")
    best_save = save_in(folder / "best")
    best = min(history.validations, key=lambda validation: validation.loss, default=None)
    recent = history.steps[-20:]
    return {
        "kind": "run",
        "finished": history.is_finished,
        "step": history.step,
        "total_steps": history.info["total_steps"],
        "epoch": recent[-1]["epoch"] if recent else 0,
        "base_model": history.info["base_model"]["name"],
        "song_count": len(history.info["songs"]),
        "recent_loss": fmean(line["loss"] for line in recent) if recent else None,
        "seconds_a_step": fmean(line["seconds"] for line in recent) if recent else None,
        "best": losses_of(best) if best else None,
        "checkpoints": [step_of(path) for path in checkpoints_in(folder)],
        "resumable": resumable,
        "final_adapter_step": final_save.step if final_save else None,
        "best_adapter_step": best_save.step if best_save else None,
        "split_is_trusted": history.split_is_trusted if history.validations else None,
        "verdict": verdict(history),
        "advice": advice(history),
        "planner": planning(history),
    }
