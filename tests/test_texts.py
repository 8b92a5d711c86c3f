import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from ggufmake import texts
from ggufmake.errors import UserError

DOCUMENTS = ["A first document.\nIt has two lines.", "二つ目の文書です。"]
TEXT = "".join(f"{document}\n\n" for document in DOCUMENTS)
LINES = "".join(json.dumps({"id": "a long identifier " * 9, "text": document}) + "\n" for document in DOCUMENTS)


def as_parquet(column):
    stream = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({"url": ["u"] * len(column), "content": column}), stream)
    return stream.getvalue().to_pybytes()


FORMS = {
    "plain.txt": TEXT.encode(),
    "from Notepad.TXT": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "rows.jsonl": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "rows.json.gz": gzip.compress(LINES.encode()),
    "documents.parquet": as_parquet([document.replace("\n", "\r\n") for document in DOCUMENTS]),
    "lines.parquet": as_parquet(["", *TEXT.splitlines(keepends=True)]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_text_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert texts.read(str(tmp_path / name), 1000) == TEXT
    assert texts.read(str(tmp_path / name), 7) == "A first"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("latin.txt", "café".encode("latin-1")),
        ("binary.txt", b"ab\0cd"),
        ("broken.jsonl", b'{"text": "unfinished'),
        ("numbers.jsonl", b'{"score": 3}'),
        ("not.parquet", b"plain words"),
        ("cut.txt.gz", FORMS["packed.txt.gz"][:-12]),
    ],
)
def test_a_file_that_is_not_text_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} cannot be read as text"):
        texts.read(str(tmp_path / name), 1000)


def test_only_a_files_own_name_is_public():
    assert texts.public_name("/home/someone/private/notes.txt") == "notes.txt"
    assert texts.public_name("hf://datasets/a/b/test.parquet") == "hf://datasets/a/b/test.parquet"
