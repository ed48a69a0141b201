"""What a run's measurements say of its recommended save. docs/report.md explains each verdict."""

import contextlib
import math
from pathlib import Path
from statistics import fmean, variance
from typing import NamedTuple

from ..checkpoint import AdapterMetadata
from ..run_folder import find_adapter, measurement_of, read_history, run_dir_for_adapter
from .history import History, Score, Validation, evened_out
from .playing import planner_advice

# A held-out loss may lie this far above the base model's from overfitting alone.
MOST_OVERFITTING = 0.05


class Verdict(NamedTuple):
    tone: str  # good, mixed, unknown or harmful
    headline: str
    findings: list[str]  # sentences
    needs_lower_lr: bool = False

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *self.findings])


def verdict(history: History) -> Verdict:
    if history.outcome == "failed":
        problem = str(history.info.get("problem"))
        return Verdict("harmful", "The run failed", [f"After step {history.step}: {problem}"], "--lr" in problem)
    if history.recommended:
        judged = history.validation_of(history.recommended.name)
    else:  # where every save is harmful, the least harmful one shows it
        judged = history.validation_of("best") or history.last_validation
    if not judged:
        is_to_come = history.settings.get("val_every") and not history.is_finished
        reason = "The first validation is still to come." if is_to_come else "Listen to it, or run `score`."
        return Verdict("unknown", "Not measured against the base model", [reason])

    sentences = findings(history, judged)
    scores = list(filter(None, [judged.plain, judged.hinted]))
    helps = any(score.helps for score in scores)
    is_damaged = has_done_damage(history, judged, helps)
    if judged.is_harmful or (is_damaged and not helps):
        return Verdict("harmful", "Worse than the base model", [*sentences, "Training did damage."], True)
    if not helps:
        return Verdict("unknown", "No clear gain", sentences)
    if not judged.is_held_out:
        songs = " on songs that it learned"
    elif not history.split_is_trusted:
        songs = " on songs that it may have learned"
    else:
        songs = ""
    if is_damaged:
        sentences.append(f"The training after step {judged.step} did damage.")
    is_doubtful = judged.is_held_out and not history.split_is_trusted
    is_mixed = is_damaged or is_doubtful or any(score.harms for score in scores)
    return Verdict("mixed" if is_mixed else "good", f"Better than the base model{songs}", sentences, is_damaged)


def has_done_damage(history: History, judged: Validation, helps: bool) -> bool:
    """Return whether the run has ended up worse than the base model, by more than overfitting explains."""
    last = history.last_validation
    if not (last and last.is_harmful):
        return False
    is_overfitting = helps and last.plain.gain > -MOST_OVERFITTING and has_learned_more_since(history, judged.step)
    return not is_overfitting


def beside_the_base(score: Score) -> str:
    noise = f" (noise ±{score.noise:.2%})" if score.noise else ""
    return f"{abs(score.gain):.2%} {'below' if score.gain >= 0 else 'above'} the base model's{noise}"


def findings(history: History, judged: Validation) -> list[str]:
    loss = "the held-out loss" if judged.is_held_out else "the loss on learned songs"
    sentences = [f"At step {judged.step} {loss} is {beside_the_base(judged.plain)}."]
    if judged.hinted:
        sentences.append(f"With hints it is {beside_the_base(judged.hinted)}.")
    last = history.last_validation or judged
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
    """Return a sentence if final/ is a real rival of best/. On learned songs, best/ is the closer one anyway."""
    save = history.recommended
    judged = history.validation_of("best") if save and save.name == "best" and history.is_finished else None
    if not (judged and judged.is_held_out) or verdict(history).needs_lower_lr:
        return ""
    if has_learned_more_since(history, judged.step):
        return "The last save has learned the songs more closely, which some prefer, so choose by ear."
    return ""


def planning_of(metadata: AdapterMetadata, path: Path) -> list[str]:
    """Return whether to let the apps plan the song. Harm in just one mode goes before how the adapter was trained."""
    # Anyone may have written or edited this metadata.
    hint_ratio = 0.0
    with contextlib.suppress(KeyError, TypeError, ValueError):
        hint_ratio = float(metadata["settings"]["hint_ratio"])
    run = None if "validation" in metadata else run_dir_for_adapter(find_adapter(path))
    with contextlib.suppress(KeyError, TypeError):
        measurement = measurement_of(metadata, read_history(run) if run else []) or {}
        harms_plain, harms_hinted = Score.of(measurement).harms, Score.of(measurement, "hinted_").harms
        if harms_hinted and not harms_plain:
            return ["It does harm with hints.", *planner_advice(0)]
        if harms_plain and not harms_hinted:
            return ["It does harm without hints.", *planner_advice(1)]
    return planner_advice(hint_ratio)
