"""Text files as people save them."""

import pytest

from acestep_lora import InputError, files
from acestep_lora.tools.songs import typed_text
from acestep_lora.tools.songs.typed_text import read_typed


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(typed_text, "USUAL_CODE_PAGE", "cp1252")

    def run(text, encoding, code_page=None):
        (tmp_path / "a.txt").write_bytes(text.encode(encoding))
        return read_typed(tmp_path / "a.txt", code_page)

    return run


@pytest.mark.parametrize(
    "text", ["café", "naïve", "ação, coração", "où ça? déjà", "jää, sää, pää", "it’s “calm”…", "rock’n’roll"]
)
def test_short_western_text_is_read_and_shown(read, capsys, text):
    assert read(text, "cp1252") == text
    assert f"{text.split()[-1]}' looks wrong, give --encoding" in capsys.readouterr().err


@pytest.mark.parametrize("code_page", [None, "gbk", "windows-1251"])
def test_unicode_wins_over_any_code_page(read, capsys, code_page):
    for text in ("", "plain", "ação, coração", "la\u200bla\u200b", "a ♪♪♪ ~~~ 🎸", "# coding: koi8-r é"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
            assert read(text, encoding, code_page) == text
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "code_page"), [("тихая песня", "cp1251"), ("рок", "cp1251"), ("流行", "gbk"), ("발라드", "cp949")]
)
def test_another_script_is_shown_as_it_was_read_until_its_code_page_is_named(read, capsys, text, code_page):
    content = "file,caption\n" + "a.wav,calm piano\n" * 20 + f"b.wav,{text}\n"
    garbled = read(content, code_page).splitlines()[-1]
    assert f"{garbled!r} looks wrong, give --encoding" in capsys.readouterr().err
    assert read(content, code_page, code_page) == content


def test_rich_text_is_refused_with_the_remedy(read):
    with pytest.raises(InputError, match="a.txt is rich text.*Make Plain Text"):
        read("{\\rtf1\\ansi\\ansicpg1252\n\\f0\\fs24 warm piano}", "ascii")


def test_a_file_over_the_limit_is_refused_in_any_encoding(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="a.txt is over the limit"):
        read("café au lait", "cp1252", "cp1252")


def test_a_named_code_page_is_taken_at_its_word(read, capsys):
    assert read("čađ\r\nšuma\rž", "mac_croatian", "mac_croatian") == "čađ\nšuma\nž"
    assert not capsys.readouterr().err


def test_windows_own_code_page_needs_no_flag(read, monkeypatch):
    monkeypatch.setattr(typed_text, "USUAL_CODE_PAGE", "cp1251")
    assert read("тихая песня", "cp1251") == "тихая песня"


def test_utf_16_that_is_cut_off_is_not_read_as_a_code_page(tmp_path):
    (tmp_path / "a.txt").write_bytes("calm piano".encode("utf-16-le")[:-1])
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_typed(tmp_path / "a.txt", None)
