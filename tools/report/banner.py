"""The verdict at the head of a page. Its sign, its words and its frame each tell a good run from a bad one."""

from typing import NamedTuple

from .history import History
from .markup import Html, element, joined
from .verdict import advice, harms, helps, is_past_its_best, planning, training_loss_rose, verdict


class Headline(NamedTuple):
    tone: str  # a CSS class
    text: str


def headline(history: History) -> Headline:
    if not history.validations:
        if training_loss_rose(history):
            return Headline("harmful", "✕ The training loss rose")
        return Headline("unknown", "? Not validated")
    last = history.validations[-1]
    if harms(last):
        mode = " without hints" if last.hinted and not harms(last.hinted) else ""
        return Headline("harmful", f"✕ Step {last.step} is worse than the base model{mode}")
    if not history.split_is_trusted:
        return Headline("mixed", "! Not to be trusted")
    if last.hinted and harms(last.hinted):
        return Headline("mixed", f"! Step {last.step} is worse than the base model with hints")
    if is_past_its_best(history.validations):
        return Headline("mixed", "! Past its best")
    if helps(last):
        return Headline("good", "✓ Better than the base model")
    return Headline("unknown", f"? No clear gain{' without hints' if last.hinted else ''}")


def verdict_box(history: History) -> Html:
    tone, text = headline(history)
    what_to_load = advice(history)
    how_to_play = planning(history)
    parts = [element("h2", text), element("p", verdict(history)), element("p", element("strong", what_to_load))]
    if how_to_play not in what_to_load:
        parts.append(element("p", how_to_play, "faint"))
    return element("div", joined(parts), f"verdict {tone}")
