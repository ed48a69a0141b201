"""The one rule that decides a song's text, from what its sources say and from the flags."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...runtime import InputError
from ..languages import CODE_OF, language_warning, lyrics_contradict
from ..song_text import INSTRUMENTAL, TEXT_FIELDS, SongText, read_values
from .fields import meaning
from .lyrics import quoted, read_lyrics, with_times_of
from .song import Description, SongFlags
from .sources import PARAGRAPH, Author, Layer
from .stamps import Line

MOST_TRIGGER_WORDS = 3
VOICE = r"(?:vocals?|vocalists?|voices?|singers?|singing|sings|sung|rapper|rapping|rapped|lyrics)"
SPEAKS_OF_VOCALS = re.compile(rf"\b{VOICE}\b|人声|[男女]声|ボーカル|보컬|вокал", re.IGNORECASE)
DENIES_VOCALS = re.compile(
    rf"\b(?:no|non|not|without|wordless)[ -](?:(?!with |but |just |only )\w+ ){{0,3}}{VOICE}\b"
    rf"|\b{VOICE}[ -](?:free|less)\b|无人声|ボーカルなし|без вокала",
    re.IGNORECASE,
)
VOICE_AS_A_SOUND = re.compile(rf"\b{VOICE}[ -](?:like|chops?|samples?|pads?|bowls?)\b", re.IGNORECASE)
WHOLLY_INSTRUMENTAL = re.compile(
    r"\binstrumental\b(?! (?:\w+ )?(?:break|passage|section|intro|outro|bridge|solo|interlude|coda|backing|part|hook))",
    re.IGNORECASE,
)
# "French vocals" and "sung in French" name the language of the words, and "French horn" does not.
NAMES_A_LANGUAGE = re.compile(
    rf"\b(\w{{4,}})(?=(?:-language)?(?: (?:male|female|lead|rap))* {VOICE}\b)"
    rf"|\b(?:{VOICE}|performed|delivered|raps)(?=(?: \w+){{0,4}}? in (\w{{4,}})\b)",
    re.IGNORECASE,
)
# Downloaders write a video's category as its genre, and rippers a stand-in.
NO_STYLE = re.compile(
    r"music|musi[kq]\w*|música|people & blogs|entertainment|film & animation|gaming|comedy|education|news & politics"
    r"|howto & style|science & technology|travel & events|sports|pets & animals|autos & vehicles|nonprofits & activism"
    r"|other|misc\w*|genre|default|audio|video|youtube|unknown genre|unclassifiable|\S*(?:www\.|://|\.com|\.net)\S*",
    re.IGNORECASE,
)


class Value(NamedTuple):
    text: str
    author: Author
    label: str  # of its source


@dataclass
class Merged:
    """The layers laid over each other."""

    candidates: dict[str, list[Value]] = field(default_factory=lambda: defaultdict(list))  # the strongest comes last
    unreadable: dict[str, InputError] = field(default_factory=dict)  # until a stronger source gives that field
    timed_lyrics: list[tuple[float, str]] = field(default_factory=list)
    lyric_remarks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def best(self, name: str) -> Value | None:
        return self.candidates[name][-1] if self.candidates[name] else None

    def has_own(self, name: str) -> bool:
        return any(value.author is not Author.DRAFT for value in self.candidates[name])

    def add(self, name: str, value: Value) -> None:
        earlier = self.best(name)
        if earlier and earlier.author is not Author.DRAFT and meaning(name, earlier.text) != meaning(name, value.text):
            self.notes.append(f"{value.label} overrides the {name} of {earlier.label}")
        self.candidates[name].append(value)
        self.unreadable.pop(name, None)

    def add_lyrics(self, given: Value, is_lrc: bool = False) -> None:
        is_drafted = given.author is Author.DRAFT
        try:
            lyrics = read_lyrics(given.text, is_lrc, is_drafted)
        except InputError as error:
            raise InputError(f"in {given.label}, {error}") from error
        remarks = [] if is_drafted else [f"in the lyrics of {given.label}, {remark}" for remark in lyrics.remarks]
        sung = meaning("lyrics", lyrics.text)
        # Earlier releases drafted [Instrumental] wherever Whisper was unsure.
        if sung is None or (is_drafted and sung == INSTRUMENTAL):
            self.notes += remarks
            return
        self.timed_lyrics = lyrics.timed or with_times_of(self.timed_lyrics, lyrics.text)
        self.lyric_remarks = remarks
        self.add("lyrics", given._replace(text=lyrics.text))
        if meaning("language", lyrics.language) is not None:
            self.add("language", given._replace(text=lyrics.language))

    @property
    def sung_words(self) -> str:
        lyrics = self.best("lyrics")
        is_sung = lyrics and read_values({"lyrics": lyrics.text})[0].get("lyrics", INSTRUMENTAL) != INSTRUMENTAL
        return "\n".join(line for line in lyrics.text.split("\n") if Line(line).is_sung) if lyrics and is_sung else ""


def resolve_text(layers: list[Layer], flags: SongFlags, wants_genre: bool = False) -> tuple[Description, list[str]]:
    """Return a song's description and the notes on it, or raise if a field that it needs cannot be read.

    This reads no file and prints nothing. wants_genre: whether --genre-ratio chose this song.
    """
    merged = merge(layers)
    settle_loose_texts(merged)
    settle_instrumental(merged, flags)
    drop_untrusted(merged)
    if "lyrics" in merged.unreadable:
        raise merged.unreadable["lyrics"]
    if "genre" in merged.unreadable and not (merged.best("caption") or flags.caption):
        raise merged.unreadable["genre"]

    chosen = {name: candidates[-1] for name, candidates in merged.candidates.items() if candidates}
    values, doubts = read_values({name: value.text for name, value in chosen.items()})
    origins = {name: chosen[name].label for name in values}
    text = SongText(**{name: values[name] for name in TEXT_FIELDS if name in values})
    notes = merged.notes + merged.lyric_remarks + [f"{doubt}. It is left out" for doubt in doubts]
    notes += filter(None, [language_warning(text.language)])
    if values.get("repeat", 1) > 1:
        notes.append("its `repeat` is stored, and counts only when training with --song-repeats")

    # The caption is the song's own, else --caption, else its draft's, else its genre.
    if flags.caption and (not merged.has_own("caption") or text.caption == text.custom_tag):
        text = replace(text, caption=flags.caption)
        origins["caption"] = "--caption"
    text = with_trigger(text, "tag_position" in values, flags, notes)
    lacks_caption = not text.caption and text.tag_position != "replace"
    wants_genre = values.get("prompt_override", "genre" if wants_genre else "caption") == "genre"
    if text.genre and (wants_genre or lacks_caption):
        text = replace(text, caption=text.genre)
        origins["caption"] = origins["genre"]
        if not wants_genre:
            notes.append("it has no caption; its genre stands in")
    description = Description(
        text=text,
        origins=origins,
        timed_lyrics=merged.timed_lyrics,
        repeat=values.get("repeat"),
        lacks_caption=lacks_caption,
        lacks_lyrics="lyrics" not in values,
        has_drafted_lyrics="lyrics" in values and chosen["lyrics"].author is Author.DRAFT,
    )
    return description, notes


def merge(layers: list[Layer]) -> Merged:
    merged = Merged()
    for author, reading in layers:
        merged.unreadable |= reading.unreadable
        for name, text in sorted(reading.fields.items(), key=lambda item: item[0] != "lyrics"):
            value = Value(text, author, reading.label)
            if name == "lyrics" or (name == PARAGRAPH and merged.has_own("caption")):
                merged.add_lyrics(value, reading.is_lrc)
            elif not (name == "genre" and author is Author.TAGGER and NO_STYLE.fullmatch(text)):
                merged.add(name, value)
    return merged


def settle_loose_texts(merged: Merged) -> None:
    """Decide what a `prompt`, a `song.txt` of one paragraph, and a trigger word of many words are."""
    for name in ("prompt", PARAGRAPH):  # either may be anything, such as a video's blurb
        if not (value := merged.best(name)):
            continue
        del merged.candidates[name]
        if not merged.has_own("caption"):
            merged.add("caption", value)
        elif name == PARAGRAPH and not merged.has_own("lyrics"):
            merged.add_lyrics(value)
            merged.notes.append("it has a caption, so the one line of its .txt file is read as its lyrics")
        elif value.text != merged.candidates["caption"][-1].text:
            merged.notes.append(f"it has a caption, so the {name} of {value.label} is left out: {quoted([value.text])}")

    trigger = merged.best("custom_tag")
    if trigger and len(trigger.text.split()) > MOST_TRIGGER_WORDS:
        caption = merged.best("caption") if merged.has_own("caption") else None
        position = merged.best("tag_position")
        text = SongText(caption.text if caption else "", custom_tag=trigger.text)
        text = replace(text, tag_position=position.text.lower() if position else "prepend")
        merged.candidates["caption"] = [trigger._replace(text=text.final_caption())]
        merged.candidates["custom_tag"] = []
        merged.candidates["tag_position"] = []
        merged.notes.append(f"the trigger word of {trigger.label} is a whole description, so it counts as the caption")


def settle_instrumental(merged: Merged, flags: SongFlags) -> None:
    """Make a song an instrumental if the user said so. `is_instrumental` outranks all lyrics but the user's own."""
    mark = merged.best("is_instrumental")
    said = meaning("is_instrumental", mark.text) if mark else None
    lyrics = merged.best("lyrics")
    if mark and said is True:
        merged.unreadable.pop("lyrics", None)
        if lyrics and merged.sung_words and lyrics.author is Author.USER:
            merged.notes.append("it is marked as instrumental but has lyrics; the lyrics are used")
        elif merged.sung_words or not lyrics:
            if lyrics and lyrics.author is Author.TAGGER:
                merged.notes.append(f"it is marked as instrumental, so the lyrics of {lyrics.label} are left out")
            merged.candidates["lyrics"] = [mark._replace(text=INSTRUMENTAL)]
            merged.timed_lyrics = []
            merged.lyric_remarks = []
    elif flags.instrumental and not lyrics:
        merged.candidates["lyrics"] = [Value(INSTRUMENTAL, Author.USER, "--instrumental")]


def drop_untrusted(merged: Merged) -> None:
    """Drop a tag's or a draft's language, and a drafted caption, where the song's other fields contradict them."""
    words = merged.sung_words
    while (language := merged.best("language")) and language.author is not Author.USER:
        code = meaning("language", language.text)
        if words and not lyrics_contradict(code, words):
            break
        # Without words, Whisper has only guessed. English is what programs write when they know no better.
        if not words and language.author is Author.TAGGER and code != "en":
            break
        merged.candidates["language"].pop()
        if words:
            merged.notes.append(f"its lyrics are not in the language that {language.label} gave, so that is left out")

    caption = merged.best("caption")
    if caption and caption.author is Author.DRAFT and (reason := contradiction_in(caption.text, merged)):
        merged.candidates["caption"].pop()
        merged.notes.append(f"its drafted caption {reason}, so it is left out; correct it in the draft")


def mention_of_vocals(caption: str) -> str | None:
    mention = SPEAKS_OF_VOCALS.search(VOICE_AS_A_SOUND.sub("", DENIES_VOCALS.sub("", caption)))
    return mention[0] if mention else None


def contradiction_in(caption: str, merged: Merged) -> str | None:
    words = merged.sung_words
    has_vocals = mention_of_vocals(caption)
    if not words:
        return "speaks of vocals, but the song is an instrumental" if has_vocals and merged.best("lyrics") else None
    if not has_vocals and (WHOLLY_INSTRUMENTAL.search(caption) or DENIES_VOCALS.search(caption)):
        return "calls it an instrumental, but the song has lyrics"
    language = merged.best("language")
    names = [(before or after).lower() for before, after in NAMES_A_LANGUAGE.findall(caption)]
    named = {CODE_OF[name] for name in names if name in CODE_OF}
    fitting = (
        named & {meaning("language", language.text)}
        if language
        else {code for code in named if not lyrics_contradict(code, words)}
    )
    return "names another language than that of the lyrics" if named and not fitting else None


def with_trigger(text: SongText, has_own_position: bool, flags: SongFlags, notes: list[str]) -> SongText:
    """Return the text with its trigger word: that of the flags, else the song's own, else the tensor folder's."""
    own = text.custom_tag
    is_dropped = flags.trigger == ""
    trigger = flags.trigger or own or ("" if is_dropped else flags.folder_trigger)
    position = text.tag_position if has_own_position or is_dropped else flags.folder_tag_position
    position = flags.tag_position or position
    if own not in ("", trigger):
        notes.append(f"--trigger replaces the trigger word {own!r}, in the caption too")
    caption = text.caption
    if own and (flags.trigger or flags.tag_position or (trigger, position) != (own, text.tag_position)):
        caption = without_trigger(caption, own) if caption != trigger else caption
    return replace(text, caption=caption, custom_tag=trigger, tag_position=position)


def without_trigger(caption: str, trigger: str) -> str:
    return "" if caption == trigger else caption.removeprefix(f"{trigger}, ").removesuffix(f", {trigger}")
