"""The stand-in Hub with its writing side, over Git LFS. Each route names the huggingface_hub function that calls it."""

import base64
import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from huggingface_hub import ModelCard

from stand_in_hub import Handler, Repository, StandInHub, git_hash, is_lfs

TOKEN = "hf_OnlyTheStandInKnowsThisOne"
SIGNATURE = "Signature=as-good-as-a-password"
CHUNK = 1_000_000
LICENCES = ["apache-2.0", "mit", "other"]
NAME = r"([^/]+/[^/]+)"


class Receiver(Handler):
    def is_authorized(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route = re.fullmatch(rf"(?:/api/models)?/{NAME}(/.*)?", path)
        name = route and route[1]
        if name in hub.private and not self.is_authorized():
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if name in hub.repositories and not route[2]:  # HfApi.model_info
            commit = hub.repositories[name].branches["main"]
            return self.reply(200, {"id": name, "sha": commit, "private": name in hub.private})
        if name in hub.repositories and route[2] == "/refs":  # llama.cpp's -hf
            commit = hub.repositories[name].branches["main"]
            return self.reply(200, {"branches": [{"name": "main", "targetCommit": commit}]})
        return super().do_GET()

    def body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def do_POST(self):
        path, body = unquote(urlsplit(self.path).path), self.body()
        self.server.requests.append((self.command, path, None))
        if route := re.fullmatch(r"/storage/(\w+)/complete", path):
            return self.complete(route[1], json.loads(body))
        if not self.is_authorized():  # as a careless proxy might, it repeats what it was sent
            return self.reply(401, {"error": f"Invalid credentials: {self.headers.get('Authorization')}"})
        for pattern, action in (
            ("/api/repos/create", self.create),
            ("/api/validate-yaml", self.validate),
            (rf"/api/models/{NAME}/preupload/main", self.preupload),
            (rf"/{NAME}\.git/info/lfs/objects/batch", self.batch),
            (rf"/{NAME}\.git/info/lfs/objects/verify", self.verify),
            (rf"/api/models/{NAME}/commit/main", self.commit),
        ):
            if route := re.fullmatch(pattern, path):
                if any(name not in self.server.repositories for name in route.groups()):
                    return self.reply(404, {}, {"X-Error-Code": "RepoNotFound"})
                return action(*route.groups(), body)
        return self.reply(404, {"error": "The stand-in has no such route."})

    def create(self, body):
        """HfApi.create_repo. A repository is public unless the request says otherwise."""
        hub, request = self.server, json.loads(body)
        name = f"{request['organization']}/{request['name']}"
        if name in hub.repositories:
            return self.reply(409, {"error": "You already created this model repo"})
        hub.create(name, private=request.get("visibility") == "private")
        return self.reply(200, {"url": f"{hub.address}/{name}"})

    def validate(self, body):
        """HfApi._validate_yaml. Of the Hub's rules it has one: a licence must be on its list."""
        licence = ModelCard(json.loads(body)["content"]).data.license
        errors = [] if licence in (None, *LICENCES) else [{"message": f'"license" must be one of {LICENCES}'}]
        return self.reply(400 if errors else 200, {"errors": errors, "warnings": []})

    def preupload(self, name, body):
        """_commit_api._fetch_upload_modes"""
        answers, there = [], self.server.files(name)
        for path in (file["path"] for file in json.loads(body)["files"]):
            answers.append({"path": path, "uploadMode": "lfs" if is_lfs(path) else "regular", "shouldIgnore": False})
            if path in there:
                answers[-1]["oid"] = hashlib.sha256(there[path]).hexdigest() if is_lfs(path) else git_hash(there[path])
        return self.reply(200, {"files": answers})

    def batch(self, name, body):
        """lfs.post_lfs_batch_info. An object that is already stored gets no actions, and a large one gets parts."""
        hub, objects = self.server, json.loads(body)["objects"]
        for entry in (entry for entry in objects if entry["oid"] not in hub.objects):
            place = f"{hub.address}/storage/{entry['oid']}"
            upload = {"href": f"{place}/whole?{SIGNATURE}"}
            if entry["size"] > CHUNK:
                parts = {f"{n + 1:05}": f"{place}/{n + 1}?{SIGNATURE}" for n in range(-(-entry["size"] // CHUNK))}
                upload = {"href": f"{place}/complete?{SIGNATURE}", "header": {"chunk_size": str(CHUNK), **parts}}
            verify = {"href": f"{hub.address}/{name}.git/info/lfs/objects/verify"}
            entry["actions"] = {"upload": upload, "verify": verify}
        return self.reply(200, {"transfer": "basic", "objects": objects})

    def do_PUT(self):
        """lfs._upload_single_part and lfs._upload_parts_iteratively"""
        hub, body = self.server, self.body()
        _, _, oid, part = urlsplit(self.path).path.split("/")
        hub.requests.append((self.command, oid, None))
        if hub.busy:
            hub.busy -= 1
            return self.reply(503, headers={"Retry-After": 0})
        if hub.capacity is not None and len(hub.objects) >= hub.capacity:
            return self.reply(400, {"error": f"No room for {hub.address}{self.path}"})
        if part == "whole":
            return self.store(oid, body)
        hub.parts[git_hash(body)] = body
        return self.reply(200, headers={"ETag": git_hash(body)})

    def complete(self, oid, request):
        """lfs._upload_multi_part"""
        parts = sorted(request["parts"], key=lambda part: part["partNumber"])
        return self.store(oid, b"".join(self.server.parts[part["etag"]] for part in parts))

    def store(self, oid, data):
        if hashlib.sha256(data).hexdigest() != oid:
            return self.reply(400, {"error": "The content does not match its id."})
        self.server.objects[oid] = data
        return self.reply(200)

    def verify(self, _, body):
        """lfs.lfs_upload"""
        request = json.loads(body)
        return self.reply(200 if len(self.server.objects.get(request["oid"], b"")) == request["size"] else 404)

    def commit(self, name, body):
        """_commit_api._send_commit"""
        hub, files = self.server, dict(self.server.files(name))
        head = hub.repositories[name].branches["main"]
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", head) == head:
                continue
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile" and value["oid"] in hub.objects:
                files[value["path"]] = hub.objects[value["oid"]]
            elif key == "deletedFile" and value["path"] in files:
                del files[value["path"]]
            else:
                return self.reply(412 if key == "header" else 400, {"error": f"Cannot apply this {key}."})
        commit = hub.commit(name, files)
        return self.reply(200, {"commitUrl": f"{hub.address}/{name}/commit/{commit}", "commitOid": commit})


class ReceivingHub(StandInHub):
    """Storage answers 503 `busy` more times, and refuses uploads once it holds `capacity` objects."""

    def __init__(self):
        super().__init__(Receiver)
        self.private, self.objects, self.parts = set(), {}, {}
        self.busy, self.capacity = 0, None

    def create(self, name, private, files=None):
        self.repositories[name] = Repository()
        self.private |= {name} if private else set()
        self.commit(name, {".gitattributes": b"*.gguf filter=lfs\n", **(files or {})})

    def commit(self, name, files):
        repository = self.repositories[name]
        commit = git_hash(f"{name} {len(repository.commits)}".encode())
        repository.commits[commit], repository.branches["main"] = files, commit
        return commit

    def files(self, name):
        repository = self.repositories[name]
        return repository.commits[repository.branches["main"]]

    def writes(self):
        sent = [(method, path) for method, path, _ in self.requests if method in ("POST", "PUT")]
        return [request for request in sent if request != ("POST", "/api/validate-yaml")]
