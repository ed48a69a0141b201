"""The text that each song is learned under: its description, and its source's settings."""

import dataclasses

from ...data import is_tensor_file
from ...runtime import InputError, warn
from .languages import language_warning
from .prompts import TEXT_FIELDS, SongText, read_values, song_text
from .record import Entry, Notes
from .sources import SongSource
from .stored import STORED, position_in, stored_metadata, without_appended
from .tensor_folder import digest


def apply_genre_ratio(entries: list[Entry], percent: float) -> None:
    """Chooses by a digest of the names, so that a second run chooses the same songs."""
    free = [entry for entry in entries if "genre" in entry.fields and "prompt_override" not in entry.fields]
    wanted = int(len(entries) * percent / 100)
    if wanted > len(free):
        warn(f"a genre ratio of {percent:g}% means {wanted} songs, but {len(free)} have a genre and no prompt_override")
    for entry in sorted(free, key=lambda entry: digest(entry.name))[:wanted]:
        entry.fields["prompt_override"] = "genre"


def with_trigger(entry: Entry, text: SongText, source: SongSource, notes: Notes) -> SongText:
    """The flags win over the song's description, and that over the word that the folder had when the source came."""
    settings = source.settings
    usual = source.usual_trigger if settings.trigger != "" else {}
    own = text.custom_tag
    trigger = settings.trigger or own or usual.get("custom_tag", "")
    if settings.trigger == "" and is_tensor_file(entry.path):  # it has no description to take the word out of
        trigger = ""
    position = text.tag_position if "tag_position" in entry.sources else usual.get("tag_position", "prepend")
    position = settings.tag_position or position
    if own not in ("", trigger) and trigger:
        notes.add(entry.name, f"--trigger replaces the trigger word {own!r}, in the caption too")
    caption = text.caption
    if own and (settings.trigger or settings.tag_position or (trigger, position) != (own, text.tag_position)):
        caption = caption.removeprefix(f"{own}, ").removesuffix(f", {own}")
        caption = "" if caption == own != trigger else caption
    return dataclasses.replace(text, caption=caption, custom_tag=trigger, tag_position=position)


def text_for(entry: Entry, source: SongSource, notes: Notes) -> tuple[SongText, int | None]:
    """And the song's `repeat`. Its caption is its own, else --caption, else its draft's, else its genre."""
    values, doubts = read_values(entry.fields)
    for doubt in doubts:
        notes.add(entry.name, f"{doubt}. It is left out")
    entry.sources = {name: origin for name, origin in entry.sources.items() if name in values}
    text = SongText(**{name: values[name] for name in TEXT_FIELDS if name in values})
    if warning := language_warning(text.language):
        notes.add(entry.name, warning)
    if values.get("repeat", 1) > 1:
        notes.add(entry.name, "its `repeat` is stored, and counts only when training with --song-repeats")

    if source.settings.caption and (not entry.has_own("caption") or text.caption == text.custom_tag):
        text = dataclasses.replace(text, caption=source.settings.caption)
        entry.sources["caption"] = "--caption"
    text = with_trigger(entry, text, source, notes)
    wants_genre = values.get("prompt_override") == "genre"
    lacks_caption = not text.caption and text.tag_position != "replace"
    if text.genre and (wants_genre or lacks_caption):
        text = dataclasses.replace(text, caption=text.genre)
        entry.sources["caption"] = entry.sources["genre"]
        if not wants_genre:
            notes.add(entry.name, "it has no caption; its genre stands in")
    return text, values.get("repeat")


def stored_text(entry: Entry) -> SongText:
    """Of a tensor file that only gains hints. It is not cleaned, so that both conditions agree."""
    metadata = stored_metadata(entry.path)
    if missing := [name for name in ("caption", "lyrics") if not isinstance(metadata.get(name), str)]:
        raise InputError(f"it stores no {' or '.join(missing)}; prepare the song's audio into a new --tensor-dir")
    text, _ = song_text(metadata)
    entry.sources = dict.fromkeys(TEXT_FIELDS, STORED)
    position = position_in(metadata, text.custom_tag) or "prepend"
    # Set apart, a trigger word at the end outlasts a caption that has to be shortened.
    caption = without_appended(text.caption, text.custom_tag) if position == "append" else text.caption
    return dataclasses.replace(text, caption=caption, tag_position=position)
