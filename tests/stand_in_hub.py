"""The reading side of the Hugging Face Hub, on loopback, with the faults that the real one can have."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    token: str | None = None  # makes it gated


def is_lfs(name):
    return name.endswith((".bin", ".safetensors", ".gguf"))


def git_hash(data, algorithm="sha1"):
    return hashlib.new(algorithm, b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, cut=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
            self.close_connection = cut is not None

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path), self.headers.get("Range")))
        if hub.rate_limited:
            hub.rate_limited -= 1
            return self.reply(429, headers={"Retry-After": 0, "RateLimit": '"api";r=0;t=0'})
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        repository = route and hub.repositories.get(route[1])
        if not repository:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        revision = unquote(route[3] or "main")
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        is_allowed = not repository.token or self.headers.get("Authorization") == f"Bearer {repository.token}"
        if route[2] == "tree":
            return self.reply(200, [self.entry(name, data, is_allowed) for name, data in files.items()])
        if route[2] != "resolve":
            return self.reply(200, {"id": route[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if not is_allowed:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        return self.send_file(commit, unquote(route[4]), files)

    def entry(self, name, data, is_allowed):
        entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
        if self.server.oid:
            return entry | {"oid": self.server.oid(name, data)}
        digest = hashlib.sha256(data).hexdigest() if is_allowed else "*" * 64
        return entry | ({"lfs": {"oid": digest, "size": len(data), "pointerSize": 130}} if is_lfs(name) else {})

    def send_file(self, commit, name, files):
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        hub, data, cut = self.server, files[name], None
        tag = hashlib.sha256(data).hexdigest() if is_lfs(name) else git_hash(data)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{tag}"', "Accept-Ranges": "bytes"}
        start = int(re.match(r"(?:bytes=(\d+))?", self.headers.get("Range", ""))[1] or 0)
        if self.command == "GET" and hub.damage.get(name):
            hub.damage[name] -= 1
            data = data[:-1] + bytes([data[-1] ^ 1])
        if self.command == "GET" and hub.drops.get(name):
            hub.drops[name] -= 1
            cut = (len(data) - start) * 3 // 4
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self.reply(206 if start else 200, data[start:], headers, cut)


class StandInHub(ThreadingHTTPServer):
    """`rate_limited`, `drops` and `damage` count how many more times each fault is played."""

    def __init__(self, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests = {}, []
        self.oid = None  # in place of the usual listing: the only hash of each file, from its name and content
        self.rate_limited, self.drops, self.damage = 0, {}, {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that a test has killed is no error."""

    def push(self, name, folder, commit=None):
        """Makes the folder's files the newest commit on main."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = commit or git_hash(b"".join(data for _, data in sorted(files.items())))
        repository = self.repositories.setdefault(name, Repository())
        repository.commits[commit], repository.branches["main"] = files, commit
        return commit

    def downloads(self):
        return [path.rpartition("/")[2] for method, path, _ in self.requests if method == "GET" and "/resolve/" in path]
