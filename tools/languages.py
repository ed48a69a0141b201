"""The languages that the model knows."""

import re
import unicodedata
from collections import Counter

# Each code, with its English name, the three-letter codes of tags, and the country codes that people type for it.
OTHER_NAMES = {
    "ar": "arabic ara",
    "az": "azerbaijani aze",
    "bg": "bulgarian bul",
    "bn": "bengali ben",
    "ca": "catalan cat",
    "cs": "czech ces cze cz",
    "da": "danish dan dk",
    "de": "german deu ger",
    "el": "greek ell gre gr",
    "en": "english eng",
    "es": "spanish spa",
    "fa": "persian farsi fas per",
    "fi": "finnish fin",
    "fr": "french fra fre",
    "he": "hebrew heb iw",
    "hi": "hindi hin",
    "hr": "croatian hrv",
    "ht": "haitian hat",
    "hu": "hungarian hun",
    "id": "indonesian ind",
    "is": "icelandic isl ice",
    "it": "italian ita",
    "ja": "japanese jpn jp",
    "ko": "korean kor kr",
    "la": "latin lat",
    "lt": "lithuanian lit",
    "ms": "malay msa may",
    "ne": "nepali nep",
    "nl": "dutch nld dut",
    "no": "norwegian nor nob nno nb nn",
    "pa": "punjabi pan",
    "pl": "polish pol",
    "pt": "portuguese por",
    "ro": "romanian ron rum",
    "ru": "russian rus",
    "sa": "sanskrit san",
    "sk": "slovak slk slo",
    "sr": "serbian srp",
    "sv": "swedish swe",
    "sw": "swahili swa",
    "ta": "tamil tam",
    "te": "telugu tel",
    "th": "thai tha",
    "tl": "tagalog filipino tgl fil",
    "tr": "turkish tur",
    "uk": "ukrainian ukr ua",
    "ur": "urdu urd",
    "vi": "vietnamese vie vn",
    "yue": "cantonese",
    "zh": "chinese mandarin zho chi cmn cn",
}
NO_LANGUAGE = ("instrumental", "und", "zxx", "xxx")
CODE_OF = {name: code for code, others in OTHER_NAMES.items() for name in [code, *others.split()]}


def read_language(text: str) -> str | None:
    name = re.sub(r"([-_][a-z]{2,4})+$", "", text.lower())  # without the region of pt-BR
    if name in NO_LANGUAGE:
        return None
    if name in CODE_OF:
        return CODE_OF[name]
    if not re.fullmatch(r"[a-z]{2,3}", name):
        raise ValueError("write a short code, such as en or ja")
    return name


def language_warning(code: str) -> str | None:
    if code == "unknown" or code in OTHER_NAMES:
        return None
    return f"language {code!r} is used as it is, but the model was trained only on {' '.join(OTHER_NAMES)}"


# The languages that are written in other letters than Latin ones, by the first word of those letters' Unicode names.
WRITTEN_IN = {
    "CYRILLIC": "bg ru sr uk az",
    "GREEK": "el",
    "ARABIC": "ar fa ur pa ms",
    "HEBREW": "he",
    "DEVANAGARI": "hi ne sa",
    "BENGALI": "bn",
    "GURMUKHI": "pa",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
    "HANGUL": "ko",
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "CJK": "zh yue ja ko",
}
# Frequent in English, and no words of the other languages that are written in Latin letters.
ENGLISH_WORDS = re.compile(
    r"\b(?:the|and|you|your|my|it|of|that|this|with|when|what|where|they|she|our|are|can|from|like|know|love|never"
    r"|one|two|out|up|down|now|there|here|not|have|got|i'm|don't)\b"
)


def script_of(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


def lyrics_contradict(language: str, lyrics: str) -> bool:
    """Return whether these words are clearly not in that language. Any language may be written in Latin letters."""
    scripts = Counter(script_of(letter) for letter in lyrics if letter.isalpha())
    script = max(scripts, key=scripts.__getitem__, default="")
    if script in WRITTEN_IN:
        return language in OTHER_NAMES and language not in WRITTEN_IN[script].split()
    return language == "en" and 15 * len(ENGLISH_WORDS.findall(lyrics.lower())) < len(lyrics.split())
