"""Lyrics as they are sung. What its form proves is not sung is removed. What only looks so stays, and is quoted."""

import html
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ...runtime import listing
from ..languages import script_of
from ..song_text import INSTRUMENTAL
from .stamps import LRC_STAMP, STAMPED_MARK, TIME, TTML_START, Line, read_ttml, timed_lines, without_stamps

TRANSCRIBER_HEADER = re.compile(r"# *Languages? *\n([^#]*)# *Lyrics?\b", re.IGNORECASE)
HTML_BREAK = re.compile(r"(?:<br ?/?>|</p>|</div>)\n?", re.IGNORECASE)
HTML_TAG = re.compile(
    r"</?(?:[abipu]|em|strong|font|span|div|pre)(?: +[\w:-]+=[^<>\n]*)?>"  # an attribute tells it from <a cappella>
    r"|</?[cv](?:[. ][^<>\n]*)?>|\{\\an\d\}",  # of subtitles
    re.IGNORECASE,
)
HTML_ENTITY = re.compile(r"&(?:[a-zA-Z]{2,8}|#\d{1,7}|#x[\da-fA-F]{1,6});")
ODD_SPACE = re.compile("[\u00a0\u1680\u2000-\u200a\u202f\u205f]")
ZERO_WIDTH = re.compile("[\u00ad\u200b\u2060]")  # but not the joiners, which Persian and Hindi need
# Letters that look the same. Sites swap them to mark their text, and the model takes them for other letters.
CYRILLIC, LATIN_FOR_CYRILLIC = "аеорсухіѕјАВЕКМНОРСТХІЅЈ", "aeopcyxisjABEKMHOPCTXISJ"
GREEK, LATIN_FOR_GREEK = "οΑΒΕΖΗΙΚΜΝΟΡΤΥΧ", "oABEZHIKMNOPTYX"
INTO_SCRIPT = {
    "LATIN": str.maketrans(CYRILLIC + GREEK, LATIN_FOR_CYRILLIC + LATIN_FOR_GREEK),
    "CYRILLIC": str.maketrans(LATIN_FOR_CYRILLIC, CYRILLIC),
    "GREEK": str.maketrans(LATIN_FOR_GREEK, GREEK),
}

# What a scraper glues to the words of a page: its header with the title, adverts, and a counter after the last word.
PAGE_HEADER = re.compile(r"\A\d+ ?Contributors?.{0,999}? Lyrics(?:[^\n\[]{0,999}Read More)? *")
ADVERT = r"You might also like|See [^\n]{1,60} Live ?Get tickets as low as \$\d+"
GLUED_ADVERT = re.compile(rf"(?:{ADVERT})(?=[\[A-Z\d])|(?<=[a-z.!?)])(?:{ADVERT})")
PAGE_FOOTER = re.compile(
    r"(?:(?<![\d.])\d[\d.]{0,9}K?|(?<=\.)\d{1,9}|(?<=[^\s\d\]]))Embed(?:Share URLCopyEmbedCopy)?\Z"
)
# Whole lines that a provider puts before or after the lyrics.
NOTICE = re.compile(
    r"\*{3,}[^*]*[a-z][^*]*\*{3,}|\(\d{8,}\)|.{0,80}(?:[©℗]|https?://|www\.).*|source ?: ?\S+"
    r"|(?:more |find more |all )?(?:lyrics?|songtexte?|paroles|letras?)?\W*"
    r"(?:(?:provided|powered|licensed|submitted|downloaded|courtesy)(?: & \w+)? (?:by|from|of)\b.*"
    r"|(?:at|from|on|by) [\w-]+\.(?:com|net|org)\W*)"
    r"|.{0,40}\ball rights reserved.*|.{0,60}\b(?:educational|personal|non-?commercial) (?:purposes|use) only.*",
    re.IGNORECASE,
)
PLAYER_DATA = re.compile(r'\{"t":-?\d+,"c":\[.*\]\}')  # NetEase's credits
# Whisper learned from subtitles, and over music it writes their credits and farewells.
SUBTITLE_CREDIT = re.compile(
    r"\W*(?:(?:subtitl|caption|transcri|translat)\w* (?:\w+ )?by\b.*|.*\bamara\.org.*"
    r"|(?:thanks?(?: you)?(?: so much| very much| all)? for (?:watching|listening)(?: and see you.*)?"
    r"|(?:please |don't forget to )?(?:like,? (?:and )?)?subscribe(?: to (?:my|our|the) channel)?"
    r"|(?:i'll )?see you in the next (?:video|one))\W*"
    r"|untertitel(?:ung)? (?:von|der|des|im)\b.*|sous-titr.*|subtítulos (?:realizados|por)\b.*|sottotitoli .*"
    r"|legendas? (?:pela|por)\b.*|(?:редактор )?субтитр.*|продолжение следует\W*|merci d'avoir regardé.*"
    r"|gracias por ver(?: el v.deo)?\W*|.*ご視聴.*|.*字幕.*|.*시청해.*)",
    re.IGNORECASE,
)
TRANSCRIBERS_REMARK = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\*[^*]*\*|[♪♫🎵🎶#]")
# A song may have any of these as a line, but has more than these.
STOCK_PHRASE = re.compile(
    r"\W*(?:thank you|thanks|you|bye|see you next time|(?:\w+ )?(?:music|musique|música|musik|applause)(?: playing)?"
    r"|no lyrics? (?:found|available|yet)|lyrics? (?:are |is )?(?:not|un) ?(?:found|available).*|lyrics coming soon"
    r"|.*(?:not|un) ?(?:in a position|licensed|authori[sz]ed|able) to (?:display|show) .*lyrics.*"
    r"|lyrics for this song have yet to be .*|暂无歌词)\W*",
    re.IGNORECASE,
)
NO_WORDS_NOTICE = re.compile(
    r"(?i:this (?:track|song) is an instrumental)|(?:此歌曲为没有填词的)?[纯純]音[乐樂]，请您?欣赏"
)

# No singer sings these before a colon.
ROLE = (
    r"lyrics?|lyricists?|(?:song)?writers?|written|composers?|composed|arrangers?|arranged|arrangement|producers?"
    r"|produced|mixing|mixed|mastering|mastered|engineers?|publishers?|isrc|komponist|auteur|compositeur|autor"
    r"|作?[词詞曲]|[词詞]曲|[编編]曲|填[词詞]|[演原主翻]唱|歌手|[制製]作人?|混音[师師]?|[录錄]音[师師棚室]?|母[带帶]|[监監][制製]|出品人?"
    r"|[发發]行|和[声聲]|[统統][筹籌]|작사|작곡|편곡"
)
# These may open a sung line too, or name a choir's part.
EVERYDAY_ROLE = (
    r"words|music|artist|album|title|vocals?|guitars?|bass|drums|piano|strings|recording|recorded|op|sp|text|texte"
    r"|musik|paroles|musique|letra|música|testo|musica|слова|музыка|автор|текст|歌|吉他|[贝貝]斯|鼓|弦[乐樂]"
)
LABELLED = re.compile(r"[(（【]?([^:：\[\]]{1,40})[:：](?!\d)(.*)")
BETWEEN_ROLES = re.compile(r"(?:[\s/／&+,、]|\(s\)|\b(?:and|und|et|y|и|by)\b)+")
CREDITED_BY = re.compile(r"(.{1,40}) by (.+)")
CHORD = r"[A-G][#b]?(?:m|maj|min|dim|aug|sus|add)?\d{0,2}(?:/[A-G][#b]?)?"
DOUBTFUL = re.compile(
    r"^[^\s:：\[]{1,20}(?: [^\sa-z:：][^\s:：]{0,19}){0,3} ?[:：](?!\d)"  # a label, such as a singer's name
    rf"|(?i:^\W*(?:{ROLE}|{EVERYDAY_ROLE})(?: and \w+)? by )[A-Z]|^(?:{ROLE})[ /／]"
    r"|[©℗]|(?i:\(c\) ?\d{4}|https?:|\w\.(?:com|net|org|txt|lrc)\b|\d ?bpm\b|you might also like|\d contributors?)"
    r"|Embed$|</\w|^\{|^#+ |^\*\*|^```|\[/\w|\\n|^\w+ ?= ?\S"  # markup and settings
    r"|(?i:^\W?(?:repeat )?(?:intro|verse|chorus|bridge|outro)[ \dx()]*$)"
    rf"|[\[(<]{TIME}[\])>]|->|^{CHORD}(?:[ |]+{CHORD})+$|\[{CHORD}\]\w"
)
MOST_QUOTED = 50  # lines in one warning


class Lyrics(NamedTuple):
    text: str
    language: str  # as a header gives it
    timed: list[tuple[float, str]]
    remarks: list[str]  # on the lines that are left out or doubted


def quoted(lines: Iterable[str]) -> str:
    return listing((repr(line.strip()[:60]) for line in dict.fromkeys(lines)), MOST_QUOTED)


def without_markup(text: str) -> str:
    text = HTML_TAG.sub("", HTML_BREAK.sub("\n", text))
    return HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]).replace("\N{NO-BREAK SPACE}", " "), text)


def in_plain_letters(text: str) -> str:
    """Make odd spaces plain, and give each word that mixes look-alike alphabets just one of them."""
    text = ZERO_WIDTH.sub("", ODD_SPACE.sub(" ", text))
    letters = Counter(map(script_of, filter(str.isalpha, text)))
    likeliest_first = sorted(INTO_SCRIPT, key=lambda script: -letters[script])

    def in_one_script(match: re.Match[str]) -> str:
        word = match[0]
        if len(set(map(script_of, word))) == 1:
            return word
        forms = ((script, word.translate(INTO_SCRIPT[script])) for script in likeliest_first)
        return next((form for script, form in forms if set(map(script_of, form)) == {script}), word)

    return re.sub(r"[^\W\d_]+", in_one_script, text)


def without_page_text(page: str) -> tuple[str, list[str]]:
    """Return the lyrics without what a scraper glued to them, and those parts."""
    removed: list[str] = []

    def remove(match: re.Match[str]) -> str:
        removed.append(match[0])
        return ""

    for glued in (PAGE_HEADER, GLUED_ADVERT, PAGE_FOOTER):
        page = glued.sub(remove, page)
    if removed:  # on such a page, an advert on a line of its own is none of the song's either
        page = re.sub(rf"(?m)^(?:{ADVERT})$\n?", remove, page)
    return page.strip(), removed


def notices_in(lines: list[Line]) -> set[int]:
    """Return the places of a provider's notices at either end, with the dots and rules that set them apart."""
    found = {place for place, line in enumerate(lines) if PLAYER_DATA.fullmatch(line.words)}
    for order in (range(len(lines)), range(len(lines))[::-1]):
        edge = []
        for place in order:
            words = lines[place].words.strip()
            is_notice = NOTICE.fullmatch(words[:300]) or SUBTITLE_CREDIT.fullmatch(words[:300])
            if not is_notice and re.search(r"\w", words):
                break
            edge.append(place)
        if any(re.search(r"\w", lines[place].words) for place in edge):
            found.update(edge)
    return found


def inventions_in(lines: list[Line]) -> set[int]:
    """Return the places of the lines that Whisper writes where nothing is sung."""
    return {place for place, line in enumerate(lines) if is_stock(line.words)}


def is_stock(words: str) -> bool:
    return bool(SUBTITLE_CREDIT.fullmatch(words[:300]) or STOCK_PHRASE.fullmatch(words[:300]))


def roles_in(words: str, form: re.Pattern[str]) -> list[str]:
    """Those of a line such as `Words and music: Anna Berg`, if its whole label is roles and a name follows."""
    match = form.fullmatch(words.strip())
    if not match:
        return []
    roles = BETWEEN_ROLES.sub(" ", match[1].lower()).split()
    name = match[2].split()
    small_words = sum(word.islower() for word in name)
    is_a_name = bool(name) and 2 * small_words < len(name)
    has_only_roles = all(re.fullmatch(f"{ROLE}|{EVERYDAY_ROLE}", role) for role in roles)
    return roles if is_a_name and has_only_roles else []


def has_a_plain_role(roles: list[str]) -> bool:
    return any(re.fullmatch(ROLE, role) for role in roles)


def credits_in(lines: list[Line]) -> set[int]:
    """Their places. A credit under an everyday word counts only outside the singing, or next to another credit."""
    sung = {place: line.words for place, line in enumerate(lines) if line.is_sung}
    labelled = {place: roles for place, words in sung.items() if (roles := roles_in(words, LABELLED))}
    found = {place for place, roles in labelled.items() if has_a_plain_role(roles)}
    for order in (list(sung), list(sung)[::-1]):
        follows_a_credit = False
        for place in order:
            if place in labelled and (follows_a_credit or place == order[0]):
                found.add(place)
            if follows_a_credit and has_a_plain_role(roles_in(sung[place], CREDITED_BY)):
                found.add(place)
            follows_a_credit = place in found
    return found


def script_of_line(words: str) -> str:
    """That of its first letter. Japanese mixes scripts, and is told by its kana."""
    if re.search("[ぁ-ヺ]", words):
        return "KANA"
    return script_of(next(filter(str.isalpha, words), " "))


def sharing_a_time(lines: list[Line]) -> list[list[int]]:
    """The places of the timed, sung lines, in a group for each time."""
    timed = [place for place, line in enumerate(lines) if line.is_sung and line.seconds]
    return [list(group) for _, group in itertools.groupby(timed, lambda place: lines[place].seconds)]


def translation_in(lines: list[Line]) -> set[int]:
    """The places of a second track: all through the song, a line's time comes again with words in one other script."""
    groups = sharing_a_time(lines)
    doubled = [group for group in groups if len(group) > 1]
    scripts = [
        (script_of_line(lines[first].words), script_of_line(lines[second].words)) for first, second, *_ in doubled
    ]
    in_another_script = [second for first, second in scripts if first != second]
    most_alike = max(map(in_another_script.count, set(in_another_script)), default=0)
    if most_alike < max(2, 0.8 * len(groups)):
        return set()
    return {place for group in doubled for place in group[1:]}


def doubtful_lines(lines: list[Line], is_lrc: bool) -> list[str]:
    sung = [line.words.strip() for line in lines if line.is_sung]
    titles = [words for words in sung[:1] if re.search(r" [-–] \w", words)]
    # A cue of subtitles often has two lines, where LRC gives each line a time of its own.
    at_once = [lines[place].words for group in sharing_a_time(lines) for place in group[1:]] if is_lrc else []
    return [*titles, *filter(DOUBTFUL.search, sung), *at_once]


def without_gaps(lines: list[Line]) -> list[Line]:
    """At most one empty line in a row."""
    return [line for before, line in itertools.pairwise([Line(""), *lines]) if line.words or before.words]


def read_lyrics(text: str, is_from_a_player: bool = False, is_drafted: bool = False) -> Lyrics:
    """Return what is sung, which is empty if nothing is left. This is the one cleaner of all lyrics.

    is_from_a_player: its times are LRC's however they are written, as in an .lrc file or a tag.
    is_drafted: Whisper wrote it, so its stock phrases are removed wherever they stand.
    """
    language = ""
    if header := TRANSCRIBER_HEADER.match(text):
        language = header[1].strip()
        text = text[header.end() :]
    page, left_out = without_page_text(in_plain_letters(without_markup(text)).strip())
    page = STAMPED_MARK.sub(r"\1", page)
    stamped = (read_ttml(text), {}) if TTML_START.match(text) else without_stamps(page, is_from_a_player)
    lines, headers = stamped or ([Line(words) for words in page.split("\n")], {})
    if stamped:  # subtitles put notes around what is sung
        lines = [line._replace(words=line.words.strip("♪♫ ")) for line in lines]

    if is_drafted:
        lines = [line._replace(words=" ".join(TRANSCRIBERS_REMARK.sub(" ", line.words).split())) for line in lines]
    for find in [inventions_in] * is_drafted + [notices_in, credits_in, notices_in, translation_in]:
        places = find(lines)
        left_out += [lines[place].words for place in sorted(places) if lines[place].words.strip()]
        lines = [line for place, line in enumerate(lines) if place not in places]
    if stamped:
        lines = without_gaps(lines)
    sung = [line.words for line in lines if line.is_sung]
    words = "\n".join(line.words for line in lines).strip()
    if len(sung) == 1 and NO_WORDS_NOTICE.fullmatch(sung[0]):
        return Lyrics(INSTRUMENTAL, "", [], [])
    if sung and all(map(is_stock, sung)):
        left_out += sung
        words = ""
    if (stamped or left_out) and not sung and INSTRUMENTAL.lower() not in words.lower():  # only a transcriber's [Music]
        words = ""

    remarks = [f"left out, as credits, a provider's text or a translation: {quoted(left_out)}"] if left_out else []
    if doubted := doubtful_lines(lines, is_lrc=LRC_STAMP.search(page) is not None):
        remarks.append(f"kept, but perhaps not sung: {quoted(doubted)}. Delete such lines, or put them in [brackets]")
    language = next((headers[key] for key in ("la", "lang", "language") if key in headers), language)
    return Lyrics(words, language, timed_lines(lines), remarks)


def letters_of(line: Line) -> str:
    return re.sub(r"[\W_]+", "", line.words.casefold())


def with_times_of(timed: list[tuple[float, str]], text: str) -> list[tuple[float, str]]:
    """Typed lyrics get the times of others whose sung lines are the same, but for case and punctuation."""
    if not timed:
        return []
    known = [line for seconds, words in timed if (line := Line(words, seconds)).is_sung]
    lines = [Line(words) for words in text.split("\n")]
    if list(map(letters_of, known)) != [letters_of(line) for line in lines if line.is_sung]:
        return []
    times = (line.seconds for line in known)
    return timed_lines([Line(line.words, next(times)) if line.is_sung else line for line in lines])
