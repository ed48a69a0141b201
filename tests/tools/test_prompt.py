"""The file that `--sample-prompts` names."""

import re

import pytest

from acestep_lora import InputError
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.sound.prompt import Prompt, read_prompts

KEYED = """# To hear on every save
caption: zz, café piano
seed: 7
lyrics:
[Verse]
Listen: la la

[Chorus]
duration: 12
---
Prompt = zz, drums
Time Signature: 3/4
key：Am
bpm:
"""


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8", name="prompts.txt"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return from_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n"])
def test_keyed_prompts_as_editors_save_them(read, encoding, line_end):
    assert read(KEYED.replace("\n", line_end), encoding) == [
        Prompt(SongText("zz, café piano", "[Verse]\nListen: la la\n\n[Chorus]"), seed=7, frames=300),
        Prompt(SongText("zz, drums", keyscale="A minor", timesignature="3"), seed=42, frames=750),
    ]


def test_a_caption_a_line(read):
    prompts = read("```text\n# two\n\n zz,\N{NO-BREAK SPACE}piano \nGenre: rock -- loud\n```")
    assert prompts == [Prompt(SongText(caption), 42, 750) for caption in ("zz, piano", "Genre: rock -- loud")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n# nothing\n", "holds no prompt"),
        ("piano\nseed: 1", "line 1: 'piano' has no key"),
        ("seed: 1\ncaption: a", "line 1: seed belongs to no prompt"),
        ("caption: a\nseed: 1\n\nseed: 2\ncaption: b", "line 4: this prompt already has seed"),
        ("caption: a\nsede: 1", "line 2: 'sede' is no key; the nearest valid one is seed"),
        ("caption: a\ncaption: b\nseed: x", "line 2: seed cannot be 'x'"),
        ("caption: a\nduration: 0", "at least 1"),
        ("caption: a\nbpm: fast", "bpm 'fast' is not understood"),
        ("caption:\nseed: 1", "has no caption"),
        ("{\\rtf1\\ansi piano}", "is rich text"),
        ("piano --d 7", "`seed: 7`"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(read, text, message):
    with pytest.raises(InputError, match=f"prompts.txt.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("caption: a\nlyrics:\nla\nsede: 7", "line 4: 'sede: 7' is read as part of the lyrics; .* is seed"),
        ("caption: a\nlyrics: la\n\nCaptoin = b", "line 4: 'Captoin = b' .* is caption"),
        ("caption: a\nlyrics: la\nlang: en", "line 3: 'lang: en' .* is language"),
        ("caption: a\nlyrics: la\nguidance: 7.5", "line 3: 'guidance: 7.5' is read as part of the lyrics"),
        ("piano\npromt: drums", "line 2: 'promt: drums' is read as part of the caption; .* is prompt"),
        ("caption: piano, seed: 7", "line 1: 'seed:' is read as part of the caption"),
        ("piano | Duration=12", "line 1: 'Duration=' is read as part of the caption"),
    ],
)
def test_a_key_that_is_taken_as_text_is_named_with_its_line(read, capsys, text, message):
    read(text)
    assert re.fullmatch(f"warning: .*prompts.txt, {message}.*\n", capsys.readouterr().err)


def test_lyrics_with_colons_are_kept_without_a_warning(read, capsys):
    lyrics = "Verse 1:\nListen: the tide\nShe said: wait till 3:00\nChorus:\nla"
    assert read(f"caption: a\nlyrics:\n{lyrics}")[0].text.lyrics == lyrics
    assert capsys.readouterr().err == ""


def test_another_format_is_not_taken_for_captions(read):
    with pytest.raises(InputError, match="plain text"):
        read('[{"caption": "a"}]', name="prompts.json")


@pytest.mark.parametrize(("caption", "is_missing"), [("zz piano", False), ("钢琴zz", False), ("jazz", True)])
def test_a_missing_trigger_is_mentioned(caption, is_missing, capsys):
    Prompt.of({"caption": caption}).mention_missing("zz")
    assert ('lacks the trigger word "zz"' in capsys.readouterr().err) == is_missing


def test_each_trigger_of_a_mix_is_looked_for_by_itself(capsys):
    Prompt.of({"caption": "band, piano, voice"}).mention_missing("voice, band, drums")
    assert re.findall('trigger word "(.*)"', capsys.readouterr().err) == ["drums"]
