"""What a run's measurements say of its advised save. docs/report.md explains each verdict."""

import math
from statistics import fmean, variance
from typing import NamedTuple

from ..run_folder import saved_step
from .history import History, Score, Validation, evened_out
from .playing import planner_advice


class Verdict(NamedTuple):
    tone: str  # good, mixed, unknown or harmful
    headline: str
    text: str

    def __str__(self) -> str:
        return f"{self.headline}. {self.text}"


def verdict(history: History) -> Verdict:
    if history.outcome == "failed":
        return Verdict("harmful", "The run failed", f"After step {history.step}: {history.info.get('problem')}")
    # Where every save is harmful, the least harmful one shows it.
    step = history.advised.step if history.advised else saved_step(history.folder / "best")
    judged = history.validations.get(step or max(history.validations, default=0))
    if not judged:
        is_to_come = history.settings.get("val_every") and not history.is_finished
        remedy = "The first validation is still to come." if is_to_come else "Listen to it, or run `score`."
        return Verdict("unknown", "Not measured against the base model", remedy)

    text = " ".join(findings(history, judged))
    scores = list(filter(None, [judged.plain, judged.hinted]))
    if judged.is_harmful:
        return Verdict("harmful", "Worse than the base model", text)
    if not any(score.helps for score in scores):
        return Verdict("unknown", "No clear gain", text)
    if not judged.is_held_out:
        songs = " on songs that it learned"
    elif not history.split_is_trusted:
        songs = " on songs that it may have learned"
    else:
        songs = ""
    is_mixed = any(score.harms for score in scores) or (judged.is_held_out and not history.split_is_trusted)
    return Verdict("mixed" if is_mixed else "good", f"Better than the base model{songs}", text)


def beside_the_base(score: Score) -> str:
    noise = f" (noise ±{score.noise:.2%})" if score.noise else ""
    return f"{abs(score.gain):.2%} {'below' if score.gain >= 0 else 'above'} the base model's{noise}"


def findings(history: History, judged: Validation) -> list[str]:
    loss = "the held-out loss" if judged.is_held_out else "the loss on learned songs"
    sentences = [f"At step {judged.step} {loss} is {beside_the_base(judged.plain)}."]
    if judged.hinted:
        sentences.append(f"With hints it is {beside_the_base(judged.hinted)}.")
    last = history.validations[max(history.validations)]
    if last.step != judged.step:
        mode = ", without hints," if last.hinted else ""
        sentences.append(f"At step {last.step}{mode} it is {beside_the_base(last.plain)}.")
    if not judged.is_held_out:
        sentences.append("No song was held out, so this shows learning or damage, and not overfitting.")
    elif not history.split_is_trusted:
        sentences.append("The split is not known to be clean: the adapter may have learned those songs earlier.")
    return sentences


def has_learned_more_since(history: History, step: int) -> bool:
    """Whether the training loss in the run's last quarter is clearly below that in the quarter up to this step."""
    draws = evened_out(history.draws, lambda draw: draw.song)
    then, now = ([draw.loss for draw in draws if 0.75 * end < draw.step <= end] for end in (step, history.step))
    if min(len(then), len(now)) < 2:
        return False
    error = math.sqrt(variance(then) / len(then) + variance(now) / len(now))
    return fmean(then) - fmean(now) > 2 * error


def choice_by_ear(history: History) -> str:
    """Empty unless final/ is a real rival of best/. On learned songs, best/ is by its measure the closer one."""
    save = history.advised
    if not (save and save.name == "best" and history.is_finished and save.step in history.validations):
        return ""
    if history.validations[save.step].is_held_out and has_learned_more_since(history, save.step):
        return "final/ has learned the songs more closely than best/; `compare` lets you choose by ear."
    return ""


def advice(history: History) -> str:
    save = history.advised
    if not save:
        is_harmful = history.outcome != "failed" and verdict(history).tone == "harmful"
        return "No save is advised; train again with a lower --lr." if is_harmful else "No save is advised."
    if not history.is_finished:
        return f"The best save so far is {save}."
    name = history.info.get("export")
    where = f"export/{name}/ or export/{name}.safetensors, which hold " if name else ""
    return f"Use {where}{save}. {choice_by_ear(history)}".rstrip()


def planning_from(validation: Validation | None, hint_ratio: float) -> str:
    """Whether to let the apps plan the song. Harm in just one mode goes before how the adapter was trained."""
    if not (validation and validation.hinted) or validation.plain.harms == validation.hinted.harms:
        return planner_advice(hint_ratio)
    if validation.hinted.harms:
        return f"It does harm with hints. {planner_advice(0)}"
    return f"It does harm without hints. {planner_advice(1)}"


def planning(history: History) -> str | None:
    if not history.advised:
        return None
    return planning_from(history.validations.get(history.advised.step), history.settings.get("hint_ratio") or 0)
