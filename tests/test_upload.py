import json
import sys

import pytest

from ggufmake import files
from receiving_hub import SIGNATURE, TOKEN, ReceivingHub
from workfolder import WorkFolder

REPOSITORY = "someone/tiny-GGUF"
FOLDER = "models/publish/tiny"


@pytest.fixture(scope="module")
def _publishable(_converted, tmp_path_factory):
    """With one file that is whole and sent in chunks, and one that is split."""
    work = _converted.copy(tmp_path_factory.mktemp("publishable") / "work")
    work.configure(quants=["q4_k_m", "f16"], split_size="2MB")
    work.configure_model(publish_to=REPOSITORY)
    work.make(f"{FOLDER}/SHA256SUMS")
    return work


@pytest.fixture
def hub():
    with ReceivingHub() as server:
        yield server


@pytest.fixture
def work(_publishable, hub, tmp_path):
    work = _publishable.copy(tmp_path / "work")
    work.use(hub)
    work.env["HF_TOKEN"] = TOKEN
    return work


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def published(hub):
    return {name: data for name, data in hub.files(REPOSITORY).items() if name != ".gitattributes"}


def test_the_stand_in_takes_the_clients_own_upload_and_gives_it_back(hub, tmp_path):
    work = WorkFolder(tmp_path / "client")
    work.use(hub)
    work.env["HF_TOKEN"] = TOKEN
    sent = {"README.md": b"---\nlicense: mit\n---\n", "small.gguf": b"GGUF", "large.gguf": bytes(range(256)) * 9000}
    (work / "up").mkdir()
    for name, data in sent.items():
        (work / "up" / name).write_bytes(data)
    script = (
        "from huggingface_hub import *\n"
        "create_repo('a/open'), create_repo('a/b', private=True)\n"
        "assert (model_info('a/open').private, model_info('a/b').private) == (False, True)\n"
        "assert not repo_exists('a/b', token=False)\n"
        "first, second = (upload_folder(repo_id='a/b', folder_path='up').oid for _ in range(2))\n"
        "assert first == second\n"
        "delete_file('.gitattributes', 'a/b', parent_commit=first)\n"
        "snapshot_download('a/b', local_dir='down')\n"
    )
    work.make("-c", script, program=[sys.executable])
    assert {path.name: path.read_bytes() for path in (work / "down").iterdir() if path.is_file()} == sent


def test_a_dry_run_lists_the_files_and_writes_nothing(work, hub):
    output = work.make("publish", "tiny", "--dry-run")
    assert all(f"send    {name} (" in output for name in contents(work / FOLDER))
    assert "new, private" in output and not hub.writes()


def test_a_broken_upload_shows_nothing_and_resumes_into_a_private_repository(work, hub):
    hub.busy, hub.capacity = 1, 1
    output = work.refuse("publish", "tiny")
    assert "No room" in output and SIGNATURE not in output
    assert REPOSITORY in hub.private and not published(hub)

    (arrived,) = hub.objects
    hub.capacity = None
    hub.requests.clear()
    output += work.make("publish", "tiny")
    assert published(hub) == contents(work / FOLDER)
    assert ("PUT", arrived) not in hub.writes()
    assert TOKEN not in output and "%|" not in output  # no bars where there is no terminal
    assert not [path for path in work.path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]

    hub.requests.clear()
    result = json.loads(work.make("publish", "tiny", "--json", stderr=None))
    assert not result["send"] and {*result["keep"]} == {*published(hub)} and result["private"]
    assert not hub.writes()


def test_a_later_upload_removes_only_files_that_ggufmake_published(work, hub):
    whole = (work / FOLDER / "tiny-q4_k_m.gguf").read_bytes()
    listing = f"{'0' * 64}  tiny-q2_k.gguf\n{'0' * 64}  tiny-q4_k_m.gguf\n".encode()
    old = {"SHA256SUMS": listing, "tiny-q2_k.gguf": b"old", "tiny-q4_k_m.gguf": whole, "theirs.gguf": b"theirs"}
    hub.create(REPOSITORY, private=True, files=old)
    work.make("publish", "tiny")
    assert published(hub) == contents(work / FOLDER) | {"theirs.gguf": b"theirs"}
    assert files.sha256(work / FOLDER / "tiny-q4_k_m.gguf") not in hub.objects


def test_a_public_repository_and_its_own_files_are_written_only_on_request(work, hub):
    hub.create(REPOSITORY, private=False, files={"README.md": b"Someone's words."})
    assert "exists and is public" in work.refuse("publish", "tiny")
    assert "has its own README.md" in work.refuse("publish", "tiny", "--public")
    assert not hub.writes()
    work.make("publish", "tiny", "--public", "--overwrite")
    assert published(hub) == contents(work / FOLDER)


def test_a_token_that_the_hub_refuses_is_not_shown(work, hub):
    work.env["HF_TOKEN"] = "hf_TheWrongOne"
    output = work.refuse("publish", "tiny")
    assert "a token that may write" in output and "TheWrongOne" not in output


def test_a_card_that_the_hub_refuses_stops_everything_until_its_header_is_corrected(work, hub):
    (work / "words.md").write_text("---\nlicense: my own\n---\nHello.")
    work.configure_model(card_text="words.md")
    assert '"license" must be one of' in work.refuse("publish", "tiny")
    assert not hub.writes() and not hub.repositories

    (work / "words.md").write_text("---\nlicense: other\n---\nHello.")
    work.make("publish", "tiny", "--to", "other/place")
    card = hub.files("other/place")["README.md"].decode()
    assert "llama-cli -hf other/place:Q4_K_M" in card and REPOSITORY not in card


def test_a_changed_file_is_not_uploaded(work, hub):
    with (work / FOLDER / "tiny-q4_k_m.gguf").open("r+b") as file:
        file.write(b"X")
    assert "tiny-q4_k_m.gguf has changed since it was made" in work.refuse("publish", "tiny")
    assert not hub.writes()


def test_publishing_needs_a_repository_and_a_token(work, hub):
    assert "not the name of a repository" in work.refuse("publish", "tiny", "--to", "no-owner")
    del work.env["HF_TOKEN"]
    assert "there is no token" in work.refuse("publish", "tiny")
    assert not hub.requests
