"""Where a run stands, for `inspect`."""

import contextlib
from pathlib import Path
from statistics import fmean
from typing import Any

from ...checkpoint import read_record
from ...run_folder import checkpoints_in, saved_step, step_of
from ...runtime import InputError
from ..history import History
from ..verdict import advice, planning, verdict

LOSSES = ("step", "val_loss", "base_val_loss", "hinted_val_loss", "hinted_base_val_loss", "held_out")


def describe_run(folder: Path) -> dict[str, Any]:
    history = History.read(folder)
    resumable = []
    for path in checkpoints_in(folder):
        with contextlib.suppress(InputError):
            resumable.append(read_record(path)["progress"]["step"])
    best = min((line for line in history.lines if "val_loss" in line), key=lambda line: line["val_loss"], default=None)
    recent = history.steps[-20:]
    return {
        "verdict": str(verdict(history)),
        "advice": advice(history),
        "planner": planning(history),
        "advised_save": str(folder / history.advised.name) if history.advised else None,
        "kind": "run",
        "finished": history.is_finished,
        "step": history.step,
        "total_steps": history.info["total_steps"],
        "epoch": recent[-1]["epoch"] if recent else 0,
        "base_model": history.info["base_model"]["name"],
        "song_count": len(history.info["songs"]),
        "recent_loss": fmean(line["loss"] for line in recent) if recent else None,
        "seconds_a_step": fmean(line["seconds"] for line in recent) if recent else None,
        "best": {name: best[name] for name in LOSSES if name in best} if best else None,
        "checkpoints": [step_of(path) for path in checkpoints_in(folder)],
        "resumable": resumable,
        "final_adapter_step": saved_step(folder / "final") or None,
        "best_adapter_step": saved_step(folder / "best") or None,
        "split_is_trusted": history.split_is_trusted if history.validations else None,
    }
