"""The text that each song is learned under: its description, the flags, and what the tensor folder remembers."""

import argparse
import dataclasses
import functools
from collections import Counter
from typing import Any

from ...data import is_tensor_file
from ...settings import listing, say, warn
from .jobs import Job
from .languages import language_warning
from .prompts import TEXT_FIELDS, SongText, read_values
from .record import Entry, Notes
from .remembered import Earlier, Remembered
from .tensor_folder import digest, file_name_for

PLACES = {"prepend": "before the caption", "append": "after the caption", "replace": "in place of the caption"}


def apply_genre_ratio(entries: list[Entry], percent: float) -> None:
    """Chooses by a digest of the names, so that a second run chooses the same songs."""
    free = [entry for entry in entries if "genre" in entry.fields and "prompt_override" not in entry.fields]
    wanted = int(len(entries) * percent / 100)
    if wanted > len(free):
        warn(f"a genre ratio of {percent:g}% means {wanted} songs, but {len(free)} have a genre and no prompt_override")
    for entry in sorted(free, key=lambda entry: digest(entry.name))[:wanted]:
        entry.fields["prompt_override"] = "genre"


def without_own_trigger(text: SongText, new: str) -> str:
    """A song's own trigger word may be inside its caption too, where it would stay beside a new one."""
    old = text.custom_tag
    caption = text.caption.removeprefix(f"{old}, ").removesuffix(f", {old}") if old else text.caption
    return "" if caption == old and new != old else caption


class TextChooser:
    def __init__(self, options: argparse.Namespace, remembered: Remembered) -> None:
        self.options = options
        self.remembered = remembered
        self.forgets_trigger = options.no_trigger or options.trigger == ""
        self.notes = Notes()
        self.kept_triggers: Counter[tuple[str, str]] = Counter()  # songs, by word and position
        self.kept_captions: Counter[str] = Counter()

    def job(self, entry: Entry) -> Job:
        values, doubts = read_values(entry.fields)
        for doubt in doubts:
            self.notes.add(entry.name, f"{doubt}. It is left out")
        entry.sources = {name: source for name, source in entry.sources.items() if name in values}
        text = SongText(**{name: values[name] for name in TEXT_FIELDS if name in values})
        if warning := language_warning(text.language):
            self.notes.add(entry.name, warning)
        if values.get("is_instrumental") is False and not entry.has_lyrics:
            self.notes.add(entry.name, "it is marked as not instrumental, but has no lyrics; add them")

        earlier = self.remembered.earlier(entry)
        given_caption = self.given_caption(entry, earlier) if text.caption in ("", text.custom_tag) else ""
        if given_caption:
            text = dataclasses.replace(text, caption=given_caption)
            entry.sources["caption"] = "--caption"
        text = self.with_trigger(entry, text, values.get("tag_position"), earlier)
        text = self.with_genre(entry, text, values)
        return Job(entry, file_name_for(entry), text, values.get("repeat"), given_caption)

    def given_caption(self, entry: Entry, earlier: Earlier | None) -> str:
        """For a song that has none of its own."""
        before = earlier.given_caption if earlier else ""
        if self.options.caption is None:
            if before:
                self.kept_captions[before] += 1
            return before
        if before not in ("", self.options.caption):
            self.notes.add(entry.name, f"--caption replaces the caption {before!r}, which an earlier --caption gave")
        return self.options.caption

    def trigger(self, entry: Entry, own: str, earlier: Earlier | None) -> str:
        if self.options.trigger:
            return self.options.trigger
        if self.options.no_trigger and is_tensor_file(entry.path):  # it has no description to take the word out of
            return ""
        if self.forgets_trigger:
            return own
        if earlier:
            return earlier.trigger or own
        return own or self.remembered.usual.trigger

    def earlier_position(self, trigger: str, earlier: Earlier | None) -> str | None:
        if not trigger or self.forgets_trigger:
            return None
        if earlier and earlier.position:
            return earlier.position
        return self.remembered.usual.position

    def with_trigger(self, entry: Entry, text: SongText, own_position: str | None, earlier: Earlier | None) -> SongText:
        options = self.options
        own = text.custom_tag
        trigger = self.trigger(entry, own, earlier)
        asked_position = options.tag_position or own_position
        position = asked_position or self.earlier_position(trigger, earlier) or "prepend"
        is_word_kept = not options.trigger and trigger not in ("", own)
        if is_word_kept or (not asked_position and position != "prepend"):
            self.kept_triggers[trigger, position] += 1
        self.note_trigger(entry, own, trigger, earlier)
        is_changed = options.trigger or options.tag_position or (trigger, position) != (own, text.tag_position)
        caption = without_own_trigger(text, trigger) if is_changed else text.caption
        return dataclasses.replace(text, caption=caption, custom_tag=trigger, tag_position=position)

    def note_trigger(self, entry: Entry, own: str, trigger: str, earlier: Earlier | None) -> None:
        note = functools.partial(self.notes.add, entry.name)
        if earlier and earlier.trigger not in ("", trigger):
            change = f"becomes {trigger!r}" if trigger else "is dropped"
            note(f"the trigger word {earlier.trigger!r} {change}")
        if not own:
            return
        if self.options.trigger:
            if own != trigger:
                note(f"--trigger replaces the trigger word {own!r}, in the caption too")
        elif self.forgets_trigger:
            if trigger:
                note(f"its own trigger word {own!r} stays; to drop that too, take it out of the song's description")
        elif own != trigger:
            note(f"the folder's trigger word {trigger!r} replaces its own, {own!r}; for its own, give --no-trigger")
        elif not earlier and self.remembered.usual.trigger not in ("", own):
            note(f"its own trigger word {own!r} is not the folder's; --trigger gives every song the same one")

    def with_genre(self, entry: Entry, text: SongText, values: dict[str, Any]) -> SongText:
        wants_genre = values.get("prompt_override") == "genre"
        lacks_caption = not text.caption and text.tag_position != "replace"
        if text.genre and (wants_genre or lacks_caption):
            if not wants_genre:
                self.notes.add(entry.name, "it has no caption; its genre stands in")
            entry.sources["caption"] = entry.sources["genre"]
            return dataclasses.replace(text, caption=text.genre)
        if wants_genre:
            self.notes.add(entry.name, "its prompt_override asks for the genre, but it has none; the caption is used")
        return text

    def tell(self) -> None:
        self.notes.tell()
        for (trigger, position), count in self.kept_triggers.items():
            say(
                f"Keeping the folder's trigger word {trigger!r}, {PLACES[position]}, for {count} songs. "
                "--trigger changes it, --tag-position moves it, and --no-trigger drops it"
            )
        for caption, count in self.kept_captions.items():
            say(f'Keeping the earlier --caption {caption!r} for {count} songs. --caption="" drops it')


def plan_jobs(entries: list[Entry], genre_ratio: float, options: argparse.Namespace) -> list[Job]:
    apply_genre_ratio([entry for entry in entries if not entry.problem], genre_ratio)
    chooser = TextChooser(options, Remembered(options.tensor_dir, entries))
    jobs = [chooser.job(entry) for entry in entries]
    chooser.tell()
    if repeated := [job.entry.name for job in jobs if (job.repeat or 1) > 1]:
        say(f"The `repeat` of {listing(repeated)} is stored, and counts only when training with --song-repeats")
    return jobs
