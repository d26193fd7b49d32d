"""Text is UTF-8 unless its first bytes or `encoding` say otherwise. No code page is guessed."""

import gzip

import pytest

from oocgbm.errors import InputError


@pytest.mark.parametrize(
    ("encoding", "town", "above", "pack", "options"),
    [
        ("cp1251", "Омск", 1, bytes, {}),
        ("cp1251", "Омск", 1, gzip.compress, {"bad_rows": "skip"}),
        ("cp1252", "Café €", 20_000, bytes, {"bad_rows": "skip"}),
        ("cp1252", "Café €", 20_000, bytes, {"piece_bytes": 50_000}),
        ("cp1252", "Café €", 20_000, gzip.compress, {"piece_bytes": 50_000}),
    ],
)
def test_other_code_pages_need_their_name(read, encoding, town, above, pack, options):
    content = pack(("y,town\r\n" + "1,Oslo\r\n" * above + f"1,{town}\r\n").encode(encoding))
    with pytest.raises(InputError, match=rf"data\.csv, line {above + 2} is not utf-8 text; set encoding="):
        read(content, **options)
    assert read(content, encoding=encoding, **options).rows[-1] == [1, town]


def test_bytes_that_the_given_encoding_lacks(read):
    with pytest.raises(InputError, match=r"data\.csv, line 3 is not cp1252 text; set encoding="):
        read(b"y,town\n1,Oslo\n1,\x81\n", encoding="cp1252")


def test_a_mark_overrules_the_option(read):
    shards = ["y,town\n1,Омск\n".encode(encoding) for encoding in ("cp1251", "utf-8-sig", "utf-16")]
    assert read(*shards, encoding="cp1251").rows == [[1, "Омск"]] * 3


def test_a_long_field_is_not_cut_within_a_character(read):
    assert read(f"y,note\n1,{'€' * 500}\n").rows == [[1, "€" * 500]]
