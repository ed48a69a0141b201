"""Text files as people save them."""

import pytest

from acestep_lora.tools.songs import typed_text
from acestep_lora.tools.songs.typed_text import read_typed

pytest.importorskip("charset_normalizer")


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(typed_text, "USUAL_CODE_PAGE", "cp1252")

    def run(text, encoding, code_page=None):
        (tmp_path / "a.txt").write_bytes(text.encode(encoding))
        return read_typed(tmp_path / "a.txt", code_page)

    return run


@pytest.mark.parametrize("text", ["café", "Björk", "ação, coração", "où ça? déjà", "Hyvää päivää, yö", "it’s “calm”…"])
def test_short_western_text_is_read_and_shown(read, capsys, text):
    assert read(text, "cp1252") == text
    assert f"{text.split()[-1]}' looks wrong, give --encoding" in capsys.readouterr().err


@pytest.mark.parametrize("code_page", [None, "gbk", "windows-1251"])
def test_unicode_wins_over_any_code_page(read, capsys, code_page):
    for text in ("", "plain", "ação, coração", "la\u200bla\u200b", "a ♪♪♪ ~~~ 🎸", "# coding: koi8-r é"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
            assert read(text, encoding, code_page) == text
    assert not capsys.readouterr().err


def test_a_wrong_reading_is_never_silent(read, capsys):
    read("file,caption\na.wav,тихая песня", "cp1251")
    assert "ïåñíÿ' looks wrong, give --encoding" in capsys.readouterr().err
