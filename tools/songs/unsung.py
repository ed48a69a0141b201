"""What stands among lyrics and is not sung: markup, a site's text, credits, translations and singers' names.

Where the form of the text shows it, it is left out. Where only a guess could tell, it stays and is quoted.
"""

import html
import itertools
import re
import unicodedata
from collections import Counter

from .stamps import TIME, Line

SHORTEST_LINE_SECONDS = 0.15
HTML_BREAK = re.compile(r"(?:<br ?/?>|</p>|</div>)\n?", re.IGNORECASE)
HTML_TAG = re.compile(
    r"</?(?:[abipu]|em|strong|font|span|div|pre)(?: +[\w:-]+=[^<>\n]*)?>"  # an attribute tells it from <a cappella>
    r"|</?[cv](?:[. ][^<>\n]*)?>|\{\\an\d\}",  # of subtitles
    re.IGNORECASE,
)
HTML_ENTITY = re.compile(r"&(?:[a-zA-Z]{2,8}|#\d{1,7}|#x[\da-fA-F]{1,6});")

# Genius's page, as scrapers copy it: its parts are glued to the lyrics.
SITE_HEADING = re.compile(
    r"\A(?:(?:\d+ Contributors?\n?|Translations).{0,999}? Lyrics(?:(?s:.{0,999}?)Read More\b)?|.{1,200}? Lyrics(?=\[))"
)
COUNT = r"\d{1,4}(?:\.\dK)?"
SITE_COUNTER = re.compile(rf"(?<! )(?:(?<=\n){COUNT}\n|{COUNT})?Embed(?:Share URLCopyEmbedCopy)?\Z")
SITE_ADVERT = re.compile(r"See .{1,80}? Live\n?Get tickets as low as \$\d+|You might also like")
SITE_SUGGESTIONS = re.compile(r"^You might also like\n((?:[^\[\n].{0,99}\n){2,6})\[", re.MULTILINE)

LABEL = re.compile(r"[(（【]?([^:：\[\]]{1,40})[:：](?!\d)(.*)")
ROLE = re.compile(
    r"\b(?:lyric(?:s|ist)?|words|music|(?:song)?writ(?:ers?|ten)|compos\w+|arrang\w+|produc\w+|mix(?:ed|ing|er)?"
    r"|master\w*|record(?:ed|ing)|engineers?|publish\w+|perform\w+|translat\w+|artist|album|title|source|vocals?"
    r"|guitars?|bass|drums|piano|strings|op|sp|isrc|text|texte|musik|komponist|paroles|musique|auteur|letra|música"
    r"|compuest[ao]|autor|testo|musica|слова|музыка|автор|текст)\b"
    r"|[词詞曲]|[演原主翻]唱|歌手|制作|製作|混音|[录錄]音|母[带帶]|[监監][制製]|出品|[发發]行|和[声聲]|吉他|[贝貝]斯|鼓|弦[乐樂]|[统統][筹籌]"
    r"|작사|작곡|편곡",
    re.IGNORECASE,
)
CREDITED_BY = re.compile(
    r"(?i:\W{0,3}(?:lyrics|words|music|written|composed|arranged|produced|performed|translated|transcribed|synced"
    r"|subtitles)(?: (?:and|&) \w+| provided)? by) (?!(?:the|an?|my|your) [a-z])"
)
ARTIST = re.compile(r"(?:.+ [-–] |[bB]y )(.+)")  # after a title, or below it
NO_WORDS_NOTICE = re.compile(r"instrumental|[纯純]音[乐樂]|インスト|연주곡|инструментал", re.IGNORECASE)
WORD_FOR_LYRICS = re.compile(
    r"\b(?:lyrics?|lrc|songtexte?|liedtexte?|paroles|letras?|testo|testi|tekst|sözleri|lirik|текст песни)\b"
    r"|歌[词詞]|가사",
    re.IGNORECASE,
)
CHORD = r"[A-G][#b]?(?:m|maj|min|dim|aug|sus|add)?\d{0,2}(?:/[A-G][#b]?)?"
SECTION_WORD = (
    r"intro|verse|chorus|refrain|bridge|hook|interlude|instrumental|solo|outro|strophe|couplet|verso|estribillo|coro"
    r"|ritornello|припев|куплет|[前间間尾]奏|[主副]歌|サビ|후렴|translation|romani[sz](?:ed|ation)"
)
BEFORE_A_SECTION_WORD = r"(?:repeat|pre|post|final|guitar|piano|english)[ -]"
AFTER_A_SECTION_WORD = r" ?\(?x?\dx?\)?| (?:one|two|three|four|i{1,3}|iv|break)"
STARTS_WITH_A_TIME = re.compile(r"\W?\d+[.:]\d")
ENDS_IN_A_SECOND_PART = re.compile(r"\S (?:/|//|\|) \S|[)）】]$")
FOREIGN_TO_A_SONG = re.compile(
    r"[©℗]|著作[权權]|(?i:\(c\) ?\d{4}|\bcopyright\b|all rights reserved)"
    r"|(?i:https?:|www\.|\w\.(?:com|net|org|txt|lrc)\b)"
    r"|^\"{3}|^\[['\"]|\\n|_x000D_"  # a program's quotes and escapes
    r"|(?i:\bbpm\W{1,3}\d|\d ?bpm\b|you might also like|\d contributors?\b)"
    r"|</\w|<[!?]|^\{|^#+ |^```|^\*\*|^\[\d+,\d+\]|^\[[a-z]+:\S|^\w+ ?= ?\S|\[/\w|^【"  # markup, settings
    rf"|(?i:^[(（<*]*(?:{BEFORE_A_SECTION_WORD})?(?:{SECTION_WORD})(?:{AFTER_A_SECTION_WORD})?[)）>*]*$)"
    r"|(?i:^\[(?:\w+ )?(?:translation|romani[sz]\w+)\]|[^\s\]]\[(?:intro|verse|chorus))"  # marks that give text away
    rf"|[\[(<]{TIME}[\])>]|-->"
    rf"|^{CHORD}(?:[ |]+{CHORD})+$|\[{CHORD}\]\w"
)


def without_markup(text: str) -> str:
    text = HTML_TAG.sub("", HTML_BREAK.sub("\n", text))
    return HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]).replace("\N{NO-BREAK SPACE}", " "), text)


def split_site_text(text: str) -> tuple[str, list[str]]:
    """The lyrics and the site's own words. Without its heading or its counter, its advert may be a real line."""
    if not SITE_HEADING.match(text) and not SITE_COUNTER.search(text):
        return text, []
    left_out = []
    for part in (SITE_HEADING, SITE_COUNTER, SITE_ADVERT):
        left_out += part.findall(text)
        text = part.sub("", text)
    return text.strip(), left_out


def suggested_songs(text: str) -> list[str]:
    """The site lists titles and artists below its advert, but the song itself may go on there too."""
    return [line for lines in SITE_SUGGESTIONS.findall(text) for line in lines.splitlines()]


def label_and_value(words: str) -> tuple[str, str]:
    """What stands before and after a colon, or nothing."""
    match = LABEL.match(words.strip())
    return (match[1].strip(), match[2].strip()) if match else ("", "")


def is_name(text: str) -> bool:
    """As `Anna`, `Verse 2` and `bpm` are, and `She said` is not."""
    words = text.split()
    if len(words) == 1:
        has_no_capitals = text.lower() == text.upper()  # such a script may have no spaces either
        return len(text) <= (6 if has_no_capitals else 20)
    return 0 < len(words) <= 4 and not any(word.islower() for word in words if word != "and")


def is_person(text: str) -> bool:
    return is_name(text) and not text.islower()


def names_a_role(words: str) -> bool:
    label, _ = label_and_value(words)
    return len(label.split()) <= 4 and ROLE.search(label) is not None


def is_credit(words: str) -> bool:
    return names_a_role(words) or CREDITED_BY.match(words) is not None


def credits_a_name(words: str) -> bool:
    """As `Music: Anna Berg` does, and `Music: my only friend` does not."""
    _, value = label_and_value(words)
    small_words = sum(word.islower() for word in value.split())
    return names_a_role(words) and (small_words < 2 or 2 * small_words <= len(value.split()))


def runs_from_role_to_name(words: str) -> bool:
    """A credit needs no colon in any language, as in `Text und Musik von Jan Meier`."""
    first, *others = re.split(r"[\s/／]+", words)
    role = ROLE.search(first)
    is_a_role = role is not None and len(first) <= len(role[0]) + 2  # as 作词 and 混音师 are
    return is_a_role and bool(others) and is_person(others[-1]) and Line(words).is_sung


def credits_at_start(lines: list[Line]) -> int:
    """How many lines go by until the last credit that comes before any singing.

    A role that is not known goes only if a known one follows. Its label stands once, while a singer's comes again.
    """
    labels = Counter(label_and_value(line.words)[0] for line in lines)
    count = 0
    for number, line in enumerate(lines, 1):
        label, _ = label_and_value(line.words)
        may_be_a_role = bool(label) and labels[label] == 1
        may_be_the_title = not count and ARTIST.match(line.words)
        is_known = credits_a_name(line.words) or line.words.startswith('{"')  # NetEase writes its credits as JSON
        goes_on = count and CREDITED_BY.match(line.words)
        if is_known or goes_on:
            count = number
        elif line.is_sung and not may_be_a_role and not may_be_the_title:
            break
    return count


def split_credits(lines: list[Line]) -> tuple[list[Line], list[str]]:
    """Players' files give credits a time, before and after the singing. An instrumental's has a notice instead."""
    start = credits_at_start(lines)
    end = len(lines) - credits_at_start(lines[start:][::-1])
    sung = [line for line in lines[start:end] if line.is_sung]
    if len(sung) == 1 and NO_WORDS_NOTICE.search(sung[0].words):
        end = start
    outside = lines[:start] + lines[end:]
    marks = [line for line in lines[:start] if line.words and not line.is_sung]
    return marks + lines[start:end], [line.words for line in outside if line.is_sung]


def moment(line: Line) -> tuple[float | None, str]:
    return line.seconds, line.voice


def sharing_a_time(lines: list[Line]) -> list[list[Line]]:
    """The timed, sung lines in groups. Two voices may sing at once, so each has its own groups."""
    timed = [line for line in lines if line.is_sung and line.seconds is not None]
    return [list(group) for _, group in itertools.groupby(timed, moment)]


def split_translation(lines: list[Line]) -> tuple[list[Line], list[str]]:
    """LRC stamps a translation, and at times a romanisation, with the time of the line above."""
    sizes = [len(group) for group in sharing_a_time(lines)]
    doubled = sum(size in (2, 3) for size in sizes)
    # If the first line stands alone and the last does too, each translation may carry the next line's time.
    if doubled < 2 or 2 * doubled <= len(sizes) or sizes[0] == sizes[-1] == 1:
        return lines, []
    kept = []
    left_out = []
    lines_at: Counter[tuple[float | None, str]] = Counter()
    for line in lines:
        if line.is_sung and line.seconds is not None:
            lines_at[moment(line)] += 1
            if lines_at[moment(line)] > 1:
                left_out.append(line.words)
                continue
        kept.append(line)
    return kept, left_out


def scripts_of(words: str) -> list[str]:
    """Those of its first and its last letter. Japanese mixes scripts, and is told by its kana."""
    if re.search("[ぁ-ヺ]", words):
        return ["KANA", "KANA"]
    ends = (next(filter(str.isalpha, letters)) for letters in (words, words[::-1]))
    return [unicodedata.name(letter, "").partition(" ")[0] for letter in ends]


def without_their_own_time(lines: list[Line]) -> list[str]:
    """In LRC that times at least half its lines, those with no time, or all but that of the line before."""
    sung = [line for line in lines if line.is_sung]
    times = [line.seconds for line in sung if line.seconds is not None]
    if not any(times) or 2 * len(times) < len(sung):
        return []
    found = []
    for above, line in itertools.pairwise(sung):
        gap = None if line.seconds is None or above.seconds is None else line.seconds - above.seconds
        comes_at_once = gap is not None and 0 <= gap < SHORTEST_LINE_SECONDS and above.voice == line.voice
        if line.seconds is None or comes_at_once:
            found.append(line.words)
    return found


def possible_translation(lines: list[Line], is_lrc: bool) -> list[str]:
    """Lines that lack a time of their own, or that change script line by line, or that all have two parts."""
    if is_lrc and (untimed := without_their_own_time(lines)):
        return untimed
    sung = [line.words for line in lines if line.is_sung and any(map(str.isalpha, line.words))]
    if len(sung) < 4:
        return []
    scripts = [scripts_of(words) for words in sung]
    if sum(above[0] != below[0] for above, below in itertools.pairwise(scripts)) >= 0.9 * (len(sung) - 1):
        return sung[1::2]
    mixed = sum(first != last for first, last in scripts)
    divided = sum(1 for words in sung if ENDS_IN_A_SECOND_PART.search(words))
    return sung if max(mixed, divided) >= 0.9 * len(sung) else []


def is_heading_or_credit(words: str) -> bool:
    """Of a line at either end. In any language, a credit is a label before a name."""
    _, value = label_and_value(words)
    artist = ARTIST.fullmatch(words)
    name = artist[1] if artist else value
    return bool(WORD_FOR_LYRICS.search(words)) or (is_person(name) and Line(words).is_sung)


def with_unknown_stamps(lines: list[Line]) -> list[str]:
    """One line may be `3:00 in the morning`, but most lines are not."""
    sung = [line.words for line in lines if line.is_sung]
    stamped = [words for words in sung if STARTS_WITH_A_TIME.match(words)]
    return stamped if len(stamped) > 1 and 2 * len(stamped) > len(sung) else []


def doubtful_lines(lines: list[Line], headers: dict[str, str]) -> list[str]:
    """Those that look like a credit, a heading, a singer's name, a setting or markup."""
    worded = [line.words.strip() for line in lines if line.words.strip()]
    if len(worded) == 1 and Line(worded[0]).is_sung and NO_WORDS_NOTICE.search(worded[0]):
        return worded
    ends = {*worded[:2], *worded[-2:]}
    artist = headers.get("ar", "").strip()
    found = []
    for count, words in enumerate(worded[:2], 1):
        if artist and artist in words:
            found = worded[:count]  # with the title above it
    for words in dict.fromkeys(worded):
        label, _ = label_and_value(words)
        looks_like_a_credit = is_credit(words) or runs_from_role_to_name(words)
        looks_unsung = looks_like_a_credit or is_name(label) or FOREIGN_TO_A_SONG.search(words)
        if looks_unsung or (words in ends and is_heading_or_credit(words)):
            found.append(words)
    return found
