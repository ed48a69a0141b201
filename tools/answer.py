"""The one answer about a run, which the terminal, the pages and `inspect` all give.

It says whether the run worked, which file goes into which app, what to type there, and what to do next.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import triggers_in
from ..data import has_trigger
from ..run_folder import REPORT_FILE, checkpoints_in, read_save_metadata, saved_step
from ..runtime import inline, short_path
from ..settings import default_lr
from .adapters.exported import is_export_current, recommended_export
from .arguments import WIDTH, command_line
from .history import History
from .lines import free_folders, in_new_folder, line_that_goes_on, with_flag, without_flags
from .playing import caption_advice, official_app_advice
from .synthetic import DEMO_MODEL
from .verdict import Verdict, choice_by_ear, planning_of, verdict

LONGEST_EXAMPLE_CAPTION = 40  # characters


class NextStep(NamedTuple):
    purpose: str  # a sentence, which ends in a colon if a command follows
    command: str = ""

    def __str__(self) -> str:
        return f"{self.purpose}\n{self.command}".rstrip()


class Answer(NamedTuple):
    verdict: Verdict
    advice: list[list[str]]  # paragraphs of sentences
    next_steps: list[NextStep]


def answer_for(history: History) -> Answer:
    its_verdict = verdict(history)
    return Answer(its_verdict, advice(history, its_verdict), next_steps(history, its_verdict))


def as_text(answer: Answer, run: Path) -> str:
    """Return the answer for a terminal."""
    lines = filled([f"{answer.verdict.headline}.", *answer.verdict.findings])
    lines += [line for paragraph in answer.advice for line in filled(paragraph)]
    if (run / REPORT_FILE).exists():
        lines.append(f"The report is {inline(short_path(run / REPORT_FILE))}")
    return "\n".join([*lines, *map(str, answer.next_steps)])


def filled(sentences: Iterable[str]) -> list[str]:
    """Join the sentences into lines that fit the terminal. None is broken, so that a path stays whole."""
    lines: list[str] = []
    for sentence in sentences:
        if lines and len(lines[-1]) + len(sentence) < WIDTH:
            lines[-1] += f" {sentence}"
        else:
            lines.append(sentence)
    return lines


# What to use


def advice(history: History, its_verdict: Verdict) -> list[list[str]]:
    save = history.recommended
    if its_verdict.tone == "harmful":
        return [["No save is worth using." if save else "No save is recommended."]]
    export = recommended_export(history.folder)
    is_current = is_export_current(history)
    if not save:
        opening = ["No save is recommended yet."]
    elif is_current:
        so_far = "" if history.is_finished else " so far"
        opening = [f"The export holds the recommended save{so_far}, of step {save.step}."]
    else:
        opening = [f"The recommended save, of step {save.step}, is not exported yet."]
    if rival := choice_by_ear(history):
        opening.append(rival)
    if export and not is_current:
        opening.append(f"The files below hold an earlier export, of step {saved_step(export)}.")
    return [opening, *(how_to_play(export) if export else [])]


def how_to_play(folder: Path) -> list[list[str]]:
    """Return the paragraphs on an export's folder and the file beside it. They go by what that adapter records."""
    metadata = read_save_metadata(folder)
    settings = metadata.get("settings", {})
    is_decomposed = settings.get("adapter_type") == "dora"
    is_decomposed |= settings.get("adapter_type") == "lokr" and bool(settings.get("lokr_weight_decompose"))
    base_name = metadata["base_model"]["name"] if "base_model" in metadata else None
    place = inline(short_path(folder))
    return [
        [f"Official app: load the folder {place}"],
        official_app_advice(is_decomposed, base_name or ""),
        [f"ComfyUI: put {place}.safetensors into models/loras"],
        caption_advice(triggers_in(metadata)) + planning_of(metadata, folder),
    ]


# What to do next


def next_steps(history: History, its_verdict: Verdict) -> list[NextStep]:
    steps = []
    is_worth_playing = history.recommended and its_verdict.tone != "harmful"
    if is_worth_playing and not is_export_current(history):
        steps.append(export_step(history.folder))
    if is_worth_playing and history.is_finished and history.info["base_model"]["name"] != DEMO_MODEL:
        steps.append(NextStep("To hear the saves beside the base model, run:", command_line(compare_line(history))))
    if its_verdict.needs_lower_lr:
        steps.append(lower_lr_step(history))
    has_diverged = history.outcome == "failed" and its_verdict.needs_lower_lr  # and would do so again
    if not history.is_finished and not has_diverged:
        steps.append(resume_step(history))
    is_worth_more = history.outcome == "stopped_early" or (history.is_finished and not its_verdict.needs_lower_lr)
    if is_worth_more and can_train_on(history):
        steps.append(train_on_step(history))
    return steps


def export_step(run: Path) -> NextStep:
    return NextStep("To export the recommended save, run:", command_line(["convert", short_path(run)]))


def training_step(history: History, purpose: str, words: list[str], in_python: str) -> NextStep:
    """Return a step that trains. No command can repeat a run whose decoder or songs came from a program."""
    if not (history.info["base_model"]["name"] and history.settings.get("tensor_dir")):
        return NextStep(f"{purpose}, call `train` again with {in_python}.")
    return NextStep(f"{purpose}, run:", command_line(words, history.info.get("processes", 1)))


def resume_step(history: History) -> NextStep:
    purposes = {"stopped": "To go on", "failed": "To go on once the cause is mended"}
    purpose = purposes.get(history.outcome or "", "To go on if you have closed it")
    return training_step(history, purpose, line_that_goes_on(history.folder), 'resume_from="latest"')


def lower_lr_step(history: History) -> NextStep:
    settings = history.settings
    usual = default_lr(settings.get("optimizer_type", "adamw"), settings.get("adapter_type", "lora"))
    lr = f"{min(usual, (settings.get('lr') or usual) / 3):.1g}"
    words = in_new_folder(line_that_goes_on(history.folder), next(free_folders(history.folder)))
    return training_step(history, "To train again with a lower --lr", with_flag(words, "--lr", lr), f"lr={lr}")


def can_train_on(history: History) -> bool:
    has_lost_patience = history.outcome == "stopped_early" and history.settings.get("early_stop_patience")
    return bool(checkpoints_in(history.folder)) and not has_lost_patience


def train_on_step(history: History) -> NextStep:
    """Return the step that trains a run to its whole length if it ended early, and else to twice that."""
    times = 1 if history.outcome == "stopped_early" else 2
    steps = times * history.info["total_steps"]
    epochs = None if history.settings.get("max_steps") else history.settings.get("epochs")
    length = ["--epochs", str(times * epochs)] if epochs else ["--max-steps", str(steps)]
    words = without_flags(line_that_goes_on(history.folder), "--epochs", "--max-steps", "--stop-when-learned")
    in_python = f'resume_from="latest" and max_steps={steps}'
    return training_step(history, f"To train on to {steps} updates", [*words, *length], in_python)


def compare_line(history: History) -> list[str]:
    run = history.folder
    words = ["compare", short_path(run), "--caption", example_caption(history)]
    words += ["--output-dir", short_path(run / "listen")]
    # By itself `compare` finds the run's model, and the other parts beside it.
    model, install = history.settings.get("model"), history.settings.get("checkpoint_dir")
    if model and install and Path(model).parent != Path(install):
        words += ["--model", short_path(model) if Path(model).is_absolute() else model]
        words += ["--checkpoint-dir", short_path(install)]
    if history.settings.get("device", "auto") != "auto":
        words += ["--device", history.settings["device"]]
    return words


def example_caption(history: History) -> str:
    """Return the start of a learned song's caption, with the trigger word that the recommended save has learned."""
    assert history.recommended
    triggers = triggers_in(read_save_metadata(history.folder / history.recommended.name))[:1]
    captions = [song["caption"] for song in history.info["songs"] if not song["held_out"] and song["caption"]]
    fitting = [caption for caption in captions if all(has_trigger(caption, trigger) for trigger in triggers)]
    start = " ".join(fitting[0].split()).lstrip("- ") if fitting else ""
    if len(start) > LONGEST_EXAMPLE_CAPTION:
        start = start[:LONGEST_EXAMPLE_CAPTION].rpartition(" ")[0].rstrip(",")
    lacking = [trigger for trigger in triggers if not has_trigger(start, trigger)]
    return ", ".join(filter(None, [*lacking, start])) or "music"
