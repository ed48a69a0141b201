"""Writes a run's report.html, one page that needs no network."""

import math
import os
import re
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ...checkpoint import write_text
from ...decoder import FRAMES_PER_SECOND
from ...run_folder import REPORT_FILE, checkpoints_in
from ...runtime import InputError, say, user_path
from ..adapters.card import KINDS
from ..adapters.facts import change_by_layer
from ..adapters.reading import read_adapter
from ..answer import answer_for, as_text
from ..arguments import command_parser
from ..history import History, losses_by
from .curves import plots
from .markup import RELOADING, Html, command, document, element, joined, player, table

SIGNS = {"good": "✓", "mixed": "!", "unknown": "?", "harmful": "✕"}  # so that no colour is needed
ENDINGS = {
    "finished": "The run has ended.",
    "stopped_early": "The run has ended early.",
    "stopped": "The run was stopped.",
    "failed": "The run has failed.",
}
PREVIEWS_SHOWN = 12
PREVIEW_NAME = re.compile(r"(?:base|step_(?P<step>[0-9]+))_(?P<subject>(?:song|prompt)_.+)")


class Activity(NamedTuple):
    """What only the running process knows."""

    seconds_a_step: float | None = None  # with its share of validations, saves and previews
    is_making_previews: bool = False


def with_relative_paths(text: str, history: History) -> str:
    """A page is passed around, so the paths of the run's settings are given from its folder."""
    folder = history.settings.get("output_dir") or history.folder
    relative = {str(folder): "."}
    for path in history.settings.values():
        if isinstance(path, str) and os.path.isabs(path):
            is_on_same_drive = Path(path).anchor == Path(folder).anchor
            relative[path] = os.path.relpath(path, folder) if is_on_same_drive else Path(path).name
    longest_first = sorted(relative, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda match: relative[match[0]], text)


def answer_box(history: History) -> Html:
    verdict, advice, next_steps = answer_for(history)
    parts = [
        element("h2", f"{SIGNS[verdict.tone]} {verdict.headline}"),
        element("p", with_relative_paths(" ".join(verdict.findings), history)),
        *(element("p", " ".join(paragraph), "advice") for paragraph in advice),
    ]
    for step in next_steps:
        parts.append(element("p", element("strong", step.purpose), "advice next"))
        parts += [command(step.command)] if step.command else []
    parts.append(element("p", "Paste commands in the folder where you ran acestep-lora.", "advice faint"))
    return element("div", joined(parts), f"verdict {verdict.tone}")


def progress(history: History, activity: Activity) -> list[Html]:
    """Return the lines under the title. While the run goes on, they are the page's most prominent."""
    total = history.info["total_steps"]
    base = history.info["base_model"]["name"] or "a given decoder"
    position = f"Step {history.step} of {total}."
    kind = KINDS.get(history.settings.get("adapter_type", ""), "LoRA")
    about = f"A {kind} for {base}. Written {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}."
    if history.outcome:
        return [element("p", f"{position} {ENDINGS.get(history.outcome, '')} {about}", "faint")]
    sentences = [position]
    if history.steps:
        pace = activity.seconds_a_step or fmean(line["seconds"] for line in history.steps[-100:])
        bound = "At most" if history.settings.get("stop_when_learned") else "About"
        sentences.append(f"{bound} {timedelta(seconds=round((total - history.step) * pace))} left.")
    if activity.is_making_previews:
        sentences.append("It is making previews.")
    elif not history.steps:
        sentences.append("The run is starting.")
    bar = Html(f'<progress value="{history.step:d}" max="{total:d}"></progress>')
    return [element("p", " ".join(sentences), "progress"), bar, element("p", about, "faint")]


def previews(history: History) -> list[Html]:
    """Return players for each prompt or song: the base model's, the recommended save's, and then the newest first."""
    files: dict[str, dict[int, str]] = defaultdict(dict)
    for file in sorted(history.folder.glob("samples/*.wav")):
        if (match := PREVIEW_NAME.fullmatch(file.stem)) and int(match["step"] or 0) <= history.step:
            files[match["subject"]][int(match["step"] or 0)] = f"samples/{file.name}"
    names = {0: "base model"} | ({history.recommended.step: str(history.recommended)} if history.recommended else {})
    parts = [element("h2", "Previews")] if files else []
    for subject, by_step in files.items():
        heading = history.info.get("previews", {}).get(subject, subject)
        players = []
        for step in sorted(by_step, key=lambda step: (step > 0, step not in names, -step)):
            name = names.get(step, f"step {step}")
            players.append(element("div", joined([name, player(by_step[step], f"{heading}: {name}", subject)])))
        parts += [element("h3", heading), element("div", joined(players[:PREVIEWS_SHOWN]), "players")]
        if older := players[PREVIEWS_SHOWN:]:
            hidden = [element("summary", "Earlier previews"), element("div", joined(older), "players")]
            parts.append(element("details", joined(hidden)))
    return parts


def song_table(songs: list[dict[str, Any]], heading: str, figures: dict[str, str]) -> Html:
    rows = []
    for song in songs:
        title = song.get("title") or song["name"]  # older runs recorded only the name of the tensor file
        rows.append(
            [title, figures.get(song["name"], ""), f"{song['frames'] / FRAMES_PER_SECOND:.0f} s", song["caption"]]
        )
    return table(["Song", heading, "Length", "Caption"], rows)


def held_out_songs(history: History) -> list[Html]:
    songs = [song for song in history.info["songs"] if song["held_out"]]
    step = history.recommended.step if history.recommended else max(history.validations, default=0)
    scores = history.validations[step].by_song if step in history.validations else {}
    gains = {song: f"{score.gain:+.2%}" for song, score in scores.items()}
    return [element("h2", "Held-out songs"), song_table(songs, f"Gain at step {step}", gains)] if songs else []


def learned_songs(history: History) -> list[Html]:
    by_song = losses_by(history.draws, lambda draw: draw.song)
    losses = {song: fmean(own[len(own) * 3 // 4 :]) for song, own in by_song.items()}
    songs = [song for song in history.info["songs"] if not song["held_out"]]
    songs.sort(key=lambda song: -losses.get(song["name"], -math.inf))
    return [
        element("h2", "Songs, hardest first"),
        element("p", "A song far above the rest may be off in style, or have the wrong caption.", "faint"),
        song_table(songs, "Recent loss", {song: f"{loss:.4f}" for song, loss in losses.items()}),
    ]


def settings(history: History) -> list[Html]:
    lines = []
    for name, value in history.settings.items():
        if value is not None:
            shown = " ".join(value) if isinstance(value, list) else with_relative_paths(str(value), history)
            lines.append(element("div", joined([element("span", name, "faint"), shown])))
    return [element("h2", "Settings"), element("div", joined(lines), "settings")]


def size_of_change(history: History) -> dict[int, float]:
    """Return the change by layer of the recommended save, or else of the newest checkpoint."""
    try:
        save = history.folder / history.recommended.name if history.recommended else checkpoints_in(history.folder)[-1]
        return change_by_layer(read_adapter(save))
    except (IndexError, InputError, OSError):  # there is none yet, or it is damaged
        return {}


def write_report(history: History, activity: Activity) -> None:
    name = history.folder.resolve().name
    parts = [
        element("h1", name),
        *progress(history, activity),
        answer_box(history),
        plots(history, size_of_change(history)),
        *previews(history),
        *held_out_songs(history),
        *learned_songs(history),
        *settings(history),
        RELOADING,
    ]
    write_text(history.folder / REPORT_FILE, document(f"{name}: training report", parts))


def main(arguments: list[str]) -> int:
    parser = command_parser("report", __doc__)
    parser.add_argument("run_dir", type=user_path, help="a run's --output-dir")
    history = History.read(parser.parse_args(arguments).run_dir)
    write_report(history, Activity())
    say(as_text(answer_for(history), history.folder))
    return 0
