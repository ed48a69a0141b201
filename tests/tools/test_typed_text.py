"""Text files as people save them."""

import pytest

from acestep_lora import InputError
from acestep_lora.tools.songs.typed_text import read_typed


@pytest.fixture
def read(tmp_path):
    def run(text, encoding, code_page=None):
        (tmp_path / "a.txt").write_bytes(text.encode(encoding))
        return read_typed(tmp_path / "a.txt", code_page)

    return run


@pytest.mark.parametrize("code_page", [None, "gbk", "windows-1251"])
def test_unicode_wins_over_any_code_page(read, capsys, code_page):
    for text in ("", "plain", "ação, coração", "la\u200bla\u200b", "a ♪♪♪ ~~~ 🎸", "# coding: koi8-r é"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
            assert read(text, encoding, code_page) == text
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "code_page"), [("café", "cp1252"), ("čaj", "cp1250"), ("рок", "cp1251"), ("流行", "gbk")]
)
def test_text_in_a_code_page_is_refused_until_that_is_named(read, text, code_page):
    with pytest.raises(InputError, match="a.txt is not Unicode text.*--encoding"):
        read(text, code_page)
    assert read(f"{text}\r\n{text}", code_page, code_page) == f"{text}\n{text}"


def test_rich_text_is_refused_with_the_remedy(read):
    with pytest.raises(InputError, match="a.txt is rich text.*Make Plain Text"):
        read("{\\rtf1\\ansi\\ansicpg1252\n\\f0\\fs24 warm piano}", "ascii")


def test_a_file_over_the_limit_is_refused_in_any_encoding(read, monkeypatch):
    monkeypatch.setattr("acestep_lora.runtime.MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="a.txt is over the limit"):
        read("café au lait", "cp1252", "cp1252")


def test_utf_16_that_is_cut_off_is_not_read_as_a_code_page(tmp_path):
    (tmp_path / "a.txt").write_bytes("calm piano".encode("utf-16-le")[:-1])
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_typed(tmp_path / "a.txt", None)
