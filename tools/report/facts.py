"""Where a run stands, for `inspect`."""

import contextlib
from pathlib import Path
from statistics import fmean
from typing import Any

from ...checkpoint import read_record
from ...run_folder import checkpoints_in, measurement_of, read_save_metadata, saved_step, step_of
from ...runtime import InputError
from ..adapters.exported import recommended_export
from ..answer import answer_for
from ..history import History
from ..verdict import planning_of

LOSSES = ("val_loss", "base_val_loss", "hinted_val_loss", "hinted_base_val_loss", "held_out")

IN_THE_ANSWER = ("verdict", "advice", "next_steps", "planner", "advised_save", "export")


def describe_run(folder: Path) -> dict[str, Any]:
    history = History.read(folder)
    resumable = []
    for path in checkpoints_in(folder):
        with contextlib.suppress(InputError):
            resumable.append(read_record(path)["progress"]["step"])
    best = read_save_metadata(folder / "best")
    measured = measurement_of(best, history.lines)
    best_losses = {name: value for name, value in (measured or {}).items() if name in LOSSES}
    answer = answer_for(history)
    save = folder / history.recommended.name if history.recommended else None
    export = recommended_export(folder)
    recent = history.steps[-20:]
    return {
        "verdict": str(answer.verdict),
        "advice": " ".join(sentence for paragraph in answer.advice for sentence in paragraph),
        "next_steps": [step._asdict() for step in answer.next_steps],
        "planner": " ".join(planning_of(read_save_metadata(save), save)) if save else None,
        "advised_save": str(save) if save else None,
        "export": str(export) if export else None,
        "kind": "run",
        "finished": history.is_finished,
        "step": history.step,
        "total_steps": history.info["total_steps"],
        "epoch": recent[-1]["epoch"] if recent else 0,
        "base_model": history.info["base_model"]["name"],
        "song_count": len(history.info["songs"]),
        "recent_loss": fmean(line["loss"] for line in recent) if recent else None,
        "seconds_a_step": fmean(line["seconds"] for line in recent) if recent else None,
        "best": {"step": best["step"], **best_losses} if measured else None,
        "checkpoints": [step_of(path) for path in checkpoints_in(folder)],
        "resumable": resumable,
        "final_adapter_step": saved_step(folder / "final") or None,
        "best_adapter_step": saved_step(folder / "best") or None,
        "split_is_trusted": history.split_is_trusted if history.validations else None,
    }
