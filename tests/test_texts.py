import gzip
import json

import pytest

from datasets_on_disk import as_parquet
from ggufmake.errors import UserError
from ggufmake.text import texts

DOCUMENTS = ["A first document.\nIt has two lines.", "二つ目の文書です。"]
TEXT = "".join(f"{document}\n\n" for document in DOCUMENTS)
LINES = "".join(json.dumps({"id": "a long identifier " * 9, "text": document}) + "\n" for document in DOCUMENTS)


FORMS = {
    "plain.txt": TEXT.encode(),
    "from Notepad.TXT": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "rows.jsonl": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "rows.json.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps([{"text": document} for document in DOCUMENTS], indent=1).encode(),
    "documents.parquet": as_parquet([document.replace("\n", "\r\n") for document in DOCUMENTS]),
    "lines.parquet": as_parquet(["", *TEXT.splitlines(keepends=True)]),
}


def read(location):
    def render(chat):
        return "".join(f"[{message['role']}] {message['content']}" for message in chat)

    return texts.read(str(location), [range(1000)], render)[0]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_text_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == TEXT and texts.length(str(tmp_path / name)) == len(TEXT)
    spans = [range(7), range(9, 9), range(12, 30), range(30, 31)]
    assert texts.read(str(tmp_path / name), spans, None) == [TEXT[span.start : span.stop] for span in spans]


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
        read(tmp_path / name)


def test_only_a_files_own_name_is_public():
    assert texts.public_name("/home/someone/private/notes.txt") == "notes.txt"
    assert texts.public_name("hf://datasets/a/b/test.parquet") == "hf://datasets/a/b/test.parquet"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": "f" * 64, "messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi there"}, "[user] Hi"),
        ({"conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}]}, "[user] A[assistant] B"),
        ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "[user] Hi"),
        ({"url": "https://example.org/" + "a" * 99, "body": "Few words"}, "Few words\n\n"),
        ({"title": "A title", "body": "Many words. " * 9}, "Many words. " * 9 + "\n\n"),
    ],
)
def test_the_text_or_chat_of_a_row_is_found(tmp_path, row, expected):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert read(path) == expected


def test_an_ambiguous_column_must_be_named(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"id": "a1", "question": "Why so?", "answer": "Just so."}))
    with pytest.raises(UserError, match=r"(?s)columns answer, question.*rows\.jsonl#COLUMN"):
        read(path)
    assert read(f"{path}#answer") == "Just so.\n\n"
    path.write_text(json.dumps({"id": "a1", "label": "yes"}))
    with pytest.raises(UserError, match="none of its columns"):
        read(path)
