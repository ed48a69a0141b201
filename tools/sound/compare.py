"""Plays one prompt and seed through the base model and a run's saves, or several strengths, on one page."""

from pathlib import Path
from typing import NamedTuple

from ...checkpoint import read_adapter
from ...console import InputError, inline, listing, say
from ...files import write_text
from ..adapters.choice import ChosenAdapter
from ..arguments import command_parser, number, user_path
from ..encoders.parts import require_audio_extra
from ..report.banner import verdict_box
from ..report.history import History, Save, Validation
from ..report.markup import document, element, player, table
from ..report.verdict import advice, save_to_load
from .takes import Request, Take, add_sampling_flags, request_of, write_takes

PAGE_FILE = "compare.html"
USUAL_SAVES = 5


class Row(NamedTuple):
    save: Save
    strength: float
    take: Take


def spread_of_saves(history: History, count: int) -> list[Save]:
    """The save to load and the newest, then each time the one that is furthest from all those and from the start."""
    saves = history.saves()
    if not saves:
        raise InputError(f"{inline(history.folder)} holds no saved adapter; wait for the run's first save")
    chosen = list(dict.fromkeys([save_to_load(history) or saves[-1], saves[-1]]))[:count]

    def distance(save: Save) -> int:
        return min(abs(save.step - step) for step in [0, *(other.step for other in chosen)])

    while len(chosen) < min(count, len(saves)):
        chosen.append(max(saves, key=distance))
    return sorted(chosen)


def rows_for(saves: list[Save], strengths: list[float], folder: Path) -> list[Row]:
    rows = []
    for save in saves:
        weights = read_adapter(save.path)
        for strength in strengths:
            ending = "" if strength == 1 else f"_strength_{strength}"
            take = Take(folder / f"step_{save.step:06d}{ending}.wav", [ChosenAdapter(save.path, strength, weights)])
            rows.append(Row(save, strength, take))
    return rows


def in_mode(validation: Validation, request: Request) -> Validation:
    """A cover is played with hints, so the losses with hints speak of it, if the run measured them."""
    return validation.hinted if request.original and validation.hinted else validation


def held_out_loss(history: History, row: Row, request: Request) -> str:
    nearest = history.validation_nearest(row.save.step)
    if not nearest:
        return ""
    validation = in_mode(nearest, request)
    remarks = [f"{validation.loss:.4f} (gain {validation.gain:+.2%})"]
    if validation is nearest.hinted:
        remarks.append("with hints")
    if validation.step != row.save.step:
        remarks.append(f"measured at step {validation.step}")
    if row.strength != 1:
        remarks.append("at strength 1")
    if not history.split_is_trusted:
        remarks.append("not to be trusted")
    return ", ".join(remarks)


def page_of(history: History, request: Request, base: Take, rows: list[Row]) -> str:
    prompt, original = request
    base_loss = f"{in_mode(history.validations[-1], request).base_loss:.4f}" if history.validations else ""
    cells: list[list[object]] = [["base model", "", player(base.path.name), base_loss, ""]]
    for row in rows:
        folder = history.name_of(row.save)
        loss = held_out_loss(history, row, request)
        cells.append([f"step {row.save.step}", f"{row.strength:g}", player(row.take.path.name), loss, folder])
    about = (
        f"Seed {prompt.seed}, {prompt.seconds} s. The folders are in {history.folder}. "
        "Start another player while one plays, and it goes on from the same moment."
    )
    if original:
        about = f"Covers of {original.path.name}, at a cover strength of {original.strength:g}. {about}"
    parts = [
        element("h1", history.folder.name),
        verdict_box(history),
        element("p", prompt.text.caption, "lead"),
        element("p", about, "faint"),
        table(["Save", "Strength", "Sound", "Held-out loss", "Folder"], cells),
        element("h2", "Lyrics"),
        element("p", prompt.text.lyrics, "lines"),
    ]
    return document(f"{history.folder.name}: comparison", parts)


def main(arguments: list[str]) -> int:
    parser = command_parser("compare", __doc__)
    add = parser.add_argument
    add("run_dir", type=user_path, help="a run's --output-dir")
    add("--output-dir", type=user_path, required=True, help=f"for {PAGE_FILE} and its audio")
    add("--strength", type=number(float), nargs="+", default=[1.0], help="each save is played at each (default: 1)")
    add("--saves", type=number(int, least=1), help=f"how many (default: {USUAL_SAVES}, or 1 with several strengths)")
    add_sampling_flags(parser)
    options = parser.parse_args(arguments)
    folder = options.output_dir
    if folder.is_file():
        raise InputError(f"--output-dir {inline(folder)} is a file; name a folder")
    if (folder / "base.wav").exists() and not (folder / PAGE_FILE).exists():
        raise InputError(f"{inline(folder / 'base.wav')} would be replaced; move it, or give another --output-dir")
    require_audio_extra("compare")
    request = request_of(options)
    history = History.read(options.run_dir)
    strengths = list(dict.fromkeys(options.strength))
    count = options.saves or (USUAL_SAVES if len(strengths) == 1 else 1)

    base = Take(folder / "base.wav", [])
    saves = spread_of_saves(history, count)
    rows = rows_for(saves, strengths, folder)
    page = page_of(history, request, base, rows)
    write_takes([base, *(row.take for row in rows)], request, options)
    write_text(folder / PAGE_FILE, page)
    say(f"Played {listing(map(history.name_of, saves))}. {advice(history)}")
    say(f"Open {inline(folder / PAGE_FILE)} in a browser")
    return 0
