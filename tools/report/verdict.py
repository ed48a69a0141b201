"""What a run's curves mean, and which folder to load. docs/report.md explains each verdict."""

import math
from statistics import fmean, variance
from typing import NamedTuple

from ..adapters.playing import planner_advice
from .history import Draw, History, Save, Validation, error_along_time, evened_out

HELD_OUT_ERRORS = 2  # a held-out difference counts when it is so many standard errors
TRAINING_ERRORS = 3  # stricter, since neighbouring steps share their weights and their songs
NOTABLE_SHARE = 0.1  # of the best gain; two validations that are closer than this are alike
# The noise of a paired gain shrinks with the adapter's change, so it cannot tell that there is hardly any change.
LEAST_EFFECT = 0.0005
FEWEST_DRAWS = 40
MEASURE_BETTER = "Hold out more songs to measure it better, and listen."
UNKNOWN_PAST = "the run went on from an adapter that may have learned the held-out songs already"


class Trend(NamedTuple):
    """The training loss in two stretches of the run, evened out for times and songs."""

    before: float
    after: float
    noise: float

    @property
    def fell(self) -> bool:
        return self.before - self.after > self.noise

    @property
    def rose(self) -> bool:
        return self.after - self.before > self.noise


def training_trend(draws: list[Draw], from_quarter: int = 0) -> Trend | None:
    """From one quarter of the draws to the last. None if there are too few."""
    if len(draws) < FEWEST_DRAWS:
        return None
    losses = [draw.loss for draw in evened_out(draws)]
    size = len(losses) // 4
    before = losses[from_quarter * size : (from_quarter + 1) * size]
    after = losses[-size:]
    noise = TRAINING_ERRORS * math.sqrt((variance(before) + variance(after)) / size)
    return Trend(fmean(before), fmean(after), noise)


def training_loss_rose(history: History) -> bool:
    trend = training_trend(history.draws())
    return trend is not None and trend.rose


def noise_of(validation: Validation) -> float:
    return HELD_OUT_ERRORS * validation.error


def has_effect(validation: Validation) -> bool:
    return math.sqrt(fmean(gain**2 for gain in validation.gains_by_time)) > LEAST_EFFECT


def helps(validation: Validation) -> bool:
    return has_effect(validation) and validation.gain > noise_of(validation)


def harms(validation: Validation) -> bool:
    return has_effect(validation) and validation.gain < -noise_of(validation)


def is_clearly_better(better: Validation, worse: Validation) -> bool:
    """Validations share their draws too, so they are compared time by time."""
    leads = [ours - theirs for ours, theirs in zip(better.gains_by_time, worse.gains_by_time, strict=False)]
    margin = max(HELD_OUT_ERRORS * error_along_time(leads), NOTABLE_SHARE * abs(better.gain))
    return better.gain - worse.gain > margin


def beside_the_base(validation: Validation) -> str:
    direction = "below" if validation.gain >= 0 else "above"
    return f"{abs(validation.gain):.2%} {direction} the base model's (noise ±{noise_of(validation):.2%})"


def is_past_its_best(validations: list[Validation]) -> bool:
    best = max(validations, key=lambda validation: validation.gain)
    last = validations[-1]
    return any(map(helps, validations)) and (is_clearly_better(best, last) or harms(last))


def verdict(history: History) -> str:
    if not history.validations:
        return training_verdict(history)
    last = history.validations[-1]
    loss = "the held-out loss without hints" if last.hinted else "the held-out loss"
    now = f"{loss} is {beside_the_base(last)}"
    text = held_out_verdict(history, now) if history.split_is_trusted else untrusted_verdict(last, now)
    return f"{text} {hinted_verdict(last.hinted, history.split_is_trusted)}" if last.hinted else text


def untrusted_verdict(last: Validation, now: str) -> str:
    """Songs that were learned flatter the adapter, so only bad news is certain."""
    if harms(last):
        return f"Harmful: {now}. That figure cannot be trusted, and the harm may be greater: {UNKNOWN_PAST}."
    return f"This validation cannot be trusted: {UNKNOWN_PAST}. For what it is worth, {now}."


def hinted_verdict(hinted: Validation, is_trusted: bool) -> str:
    figures = f"With hints, as when an app plans the song, the loss is {beside_the_base(hinted)}"
    if harms(hinted):
        return f"{figures}: harmful."
    if not is_trusted:
        return f"{figures}."
    return f"{figures}: {'a' if helps(hinted) else 'no'} clear gain."


def held_out_verdict(history: History, now: str) -> str:
    validations = history.validations
    last = validations[-1]
    if not any(map(helps, validations)):
        return verdict_without_gain(history, now)

    best = max(validations, key=lambda validation: validation.gain)
    if is_past_its_best(validations):
        figures = f"the gain was {best.gain:.2%} there, and now {now}"
        harm = ", and now harmful" if harms(last) else ""
        if training_loss_rose(history):
            return f"Unstable since step {best.step}{harm}: {figures}. The training loss rose too, so lower --lr."
        return f"Overfitting since step {best.step}{harm}: {figures}. Add songs, lower --lr, or train fewer epochs."
    if not helps(last):
        return f"No clear gain: {now}. {MEASURE_BETTER}"

    earlier = [validation for validation in validations if validation.step <= last.step * 2 / 3]
    if not earlier:
        return f"A clear gain: {now}. A trend takes two validations that lie well apart."
    if all(is_clearly_better(best, validation) for validation in earlier):
        return f"Still improving: {now}. More epochs may help."
    level = next(validation for validation in validations if not is_clearly_better(best, validation))
    return f"Levelled off since step {level.step}: {now}."


def verdict_without_gain(history: History, now: str) -> str:
    """For a run in which no validation has clearly beaten the base model."""
    last = history.validations[-1]
    trend = training_trend(history.draws())
    fits_its_songs = trend is not None and trend.fell
    if harms(last) and fits_its_songs:
        return (
            f"Harmful: {now}, while the training loss fell. The adapter has overfitted and is memorising its songs. "
            "Add songs, lower --lr, or train fewer epochs."
        )
    if harms(last):
        return f"Harmful: {now}, and the training loss has not clearly fallen. The rate is likely too high; lower --lr."
    if last.step < history.info["total_steps"] / 4:
        return f"Too early to tell: {now}."
    if not any(map(has_effect, history.validations)):
        return f"Barely changing: {now}. The rate is too low for a run of this length; raise --lr, or train longer."
    if fits_its_songs:
        return (
            f"Overfitting: the training loss fell, but {now}. It learns its own songs and nothing that carries over. "
            "Add songs, or lower --lr."
        )
    return f"No clear gain: {now}. {MEASURE_BETTER}"


def training_verdict(history: History) -> str:
    draws = history.draws()
    if history.holds_songs_out:
        caveat = "The first validation will tell more."
    elif history.settings.get("val_split"):
        caveat = "Training loss cannot show overfitting, and validation needs songs that the adapter has not learned."
    else:
        caveat = "Training loss cannot show overfitting; --val-split can."
    whole = training_trend(draws)
    late = training_trend(draws, from_quarter=2)
    if not whole or not late:
        return f"Too early to tell: there are only {len(draws)} losses. {caveat}"
    figures = f"the training loss went from {whole.before:.4f} in the first quarter to {whole.after:.4f} in the last"
    if whole.rose:
        return f"Unstable: {figures}. The rate is likely too high; lower --lr."
    if not whole.fell:
        return f"Cannot tell: {figures}, within its noise (±{whole.noise:.4f}). A real gain is often smaller. {caveat}"
    return f"{'Still improving' if late.fell else 'Levelled off'}: {figures}. {caveat}"


def save_to_load(history: History) -> Save | None:
    """The one with the best gain. A save that was not validated goes by its neighbour, and yields to one that was."""

    def merit(save: Save) -> tuple[float, int]:
        validation = history.validation_nearest(save.step)
        if not validation:
            return 0, save.step
        return validation.gain, -abs(validation.step - save.step)

    return max(history.saves(), key=merit, default=None)


def advice(history: History) -> str:
    save = save_to_load(history)
    if not save:
        return "There is no saved adapter to load."
    folder = f"{history.name_of(save)} (step {save.step})"
    validation = history.validation_nearest(save.step)
    if not validation:
        return f"Listen before you use {folder}." if training_loss_rose(history) else f"Load {folder}."
    text = advice_on(folder, validation, history.split_is_trusted)
    return f"{text} {measured_planning(validation)}".rstrip()


def advice_on(folder: str, validation: Validation, is_trusted: bool) -> str:
    songs = "the held-out songs without hints" if validation.hinted else "the held-out songs"
    if harms(validation):
        return f"No saved adapter beats the base model on {songs}; the least harmful is {folder}."
    if not is_trusted:
        return f"Choose a save by ear, with the compare command; the one to try first is {folder}."
    if helps(validation):
        return f"Load {folder}."
    return f"No saved adapter clearly beats the base model on {songs}; the one to try is {folder}."


def measured_planning(validation: Validation, save: str = "That save") -> str:
    """Empty unless the adapter does harm in just one of the two modes."""
    if not validation.hinted or harms(validation) == harms(validation.hinted):
        return ""
    if harms(validation):
        return f"{save} does no harm with hints, so play it with planning on."
    return f"{save} is harmful with hints, so play it with planning off."


def planning_from(validation: Validation | None, hint_ratio: float, save: str) -> str:
    """Whether to let the apps plan the song. What was measured goes before how the adapter was trained."""
    measured = measured_planning(validation, save) if validation else ""
    return measured or planner_advice(hint_ratio)


def planning(history: History) -> str:
    save = save_to_load(history)
    validation = history.validation_nearest(save.step) if save else None
    return planning_from(validation, history.hint_ratio, "That save")
