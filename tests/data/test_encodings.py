"""A file in any encoding gives its texts, with a note of any guess but Unicode."""

import pytest
from support.examples import texts

from rawkernels.model._core.messages import InputError
from rawkernels.model._data import files


@pytest.mark.parametrize(
    ("text", "encoding", "guess"),
    [
        ("Děkuji", "cp1250", "cp1250"),
        ("配送が遅かったです", "shift_jis", "cp932"),
        ("Привет, как дела", "cp1251", "cp1251"),
        ("Très bien, “déjà” reçu", "cp1252", "cp1252"),
    ],
)
def test_a_guessed_encoding_is_named(read, text, encoding, guess, caplog):
    assert texts(read(f'text,label\n"{text}",x\n'.encode(encoding))) == [text]
    assert f"line 2: not UTF-8, so read as {guess}" in caplog.text and "--encoding" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "La carte n’est pas arrivée",
        "Die Gebühr ist zu groß",
        "¿Cuándo llegará mañana?",
        "Perché non funziona più?",
        "Não recebi o cartão",
        "Jag förstår inte, tack ändå",
        "I paid €20 – not £5…",
        "It was 25°C in the café",
    ],
)
def test_one_row_of_western_text_is_enough(read, text):
    assert texts(read(f'text,label\n"{text}",x\n'.encode("cp1252"))) == [text]


@pytest.mark.parametrize("text", ["Il campo è vuoto", "crème brûlée", "geïnstalleerd", "ÇA VA ÉTÉ"])
def test_western_bytes_that_spell_another_language_come_with_the_flag(read, text, caplog):
    content = f"text,label\n{text},x\n".encode("cp1252")
    assert texts(read(content)) == [text] or "--encoding (cp1252 for Western text)" in caplog.text
    assert texts(read(content, encoding="cp1252")) == texts(read(content, first_rules=True)) == [text]


@pytest.mark.parametrize("word", ["così", "crème", "naïve", "señor", "£5", "it’s"])
def test_a_western_file_may_have_its_first_accent_late(read, word, caplog):
    content = "text,label\n" + "some plain words,x\n" * 15_000 + f"{word},x\n"
    assert read(content.encode("cp1252"))[-1].text == word
    assert f"line 15002: not UTF-8, so read as cp1252: {word!r}" in caplog.text


def test_utf8_may_have_its_first_accent_past_what_is_examined(read, monkeypatch, caplog):
    monkeypatch.setattr(files, "_EXAMINED", 100)
    content = "text,label\n" + "plain words,x\n" * 10 + "café,x\n"
    assert read(content)[-1].text == "café" and not caplog.text
    with pytest.raises(InputError, match=r"line 12: this is not valid utf-8.*--encoding"):
        read(content.encode("cp1252"))


def test_the_note_shows_what_a_stray_byte_does_to_utf8(read, caplog):
    found = read("text,label\ncafé,x\n".encode() + b"d\xe9j\xe0,y\n")
    assert f"line 2: not UTF-8, so read as cp1252: {found[0].text!r}" in caplog.text


@pytest.mark.parametrize("text", ["café \x1b[0m", "déjà\x0b\x07"])
def test_control_characters_do_not_hide_western_text(read, text, caplog):
    assert texts(read(f"text,label\n{text},x\n\x1a".encode("cp1252"))) == [text]
    assert "line 2: not UTF-8, so read as cp1252" in caplog.text


def test_the_first_rules_know_one_code_page(read):
    content = "text,label\nDěkuji,x\n"
    assert texts(read(content.encode("cp1250"), first_rules=True)) == ["Dìkuji"]
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32":
        assert texts(read(content.encode(encoding), first_rules=True)) == ["Děkuji"]


@pytest.mark.parametrize("text", ["plain", "a\x1b[2Jb", "é\x07\x08"])
def test_unicode_needs_no_note(read, text, caplog):
    assert texts(read(f"text,label\n{text},x\n")) == [text]
    assert not caplog.text
