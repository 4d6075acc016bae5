"""A Hugging Face hub on loopback, with one repository whose commits and faults a test decides. It takes uploads."""

import base64
import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import transformers.utils.hub
from huggingface_hub import RepoCard, constants, hf_api
from huggingface_hub.utils import _http

NAME = "maker/tiny"


class Hub:
    def __init__(self):
        self.commits, self.branches = {}, {}
        # The status that a file is refused with. The name "*" stands for every request.
        self.faults = {}
        self.downloads = []
        # Like a mirror, it then serves files alone, and its 404 does not say what is missing.
        self.is_mirror = False
        # The repositories that were created, each with `private` and its `files`.
        self.uploads = {}

    def push(self, folder, branch="main"):
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        if "*" in self.faults:
            return self.faults["*"], {}, b""
        if path.startswith(f"/{NAME}/resolve/"):
            return self._file(*path.removeprefix(f"/{NAME}/resolve/").split("/", 1))
        if path.startswith(f"/api/models/{NAME}") and not self.is_mirror:
            return self._listing(*path.removeprefix(f"/api/models/{NAME}").split("/")[1:])
        if made := self.uploads.get(name := path.removeprefix("/api/models/")):
            siblings = [{"rfilename": each} for each in made["files"]]
            card = made["files"].get("README.md", b"").decode()
            tags = RepoCard(card).data.get("tags", []) if card.startswith("---") else []
            info = {"id": name, "private": made["private"], "siblings": siblings, "tags": tags}
            return 200, {}, json.dumps(info).encode()
        return self._missing("RepoNotFound")

    def take(self, path, body, address):
        """The status and the JSON that answer a POST."""
        name, _, step = path.removeprefix("/api/models/").removesuffix("/main").rpartition("/")
        if step in self.faults:
            return self.faults[step], {}
        if step == "create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in self.uploads else 200
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.uploads.setdefault(name, {"private": is_private, "files": {}})
            return status, {"url": f"{address}/{name}"}
        if step == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": each["path"]} | plain for each in json.loads(body)["files"]]}
        if step == "commit":
            files = self.uploads[name]["files"]
            for key, value in (json.loads(line).values() for line in body.splitlines()):
                if key == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif key == "deletedFile":
                    del files[value["path"]]
            return 200, {"commitUrl": f"{address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200 if step == "validate-yaml" else 404, {}

    def _file(self, revision, name):
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return self._missing("RevisionNotFound")
        if name in self.faults:
            return self.faults[name], {}, b""
        if (body := self.commits[commit].get(name)) is None:
            return self._missing("EntryNotFound", {"X-Repo-Commit": commit})
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body

    def _listing(self, kind="revision", revision="main", *folder):
        commit = self.branches.get(revision, revision)
        if commit not in self.commits or folder:
            return self._missing("EntryNotFound" if folder else "RevisionNotFound")
        files = self.commits[commit]
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(tree if kind == "tree" else info).encode()

    def _missing(self, code, headers=None):
        return 404, {} if self.is_mirror else {"X-Error-Code": code, **(headers or {})}, b""


@contextmanager
def serving(cache):
    """While it lasts, this process knows no other hub, and its cache starts empty."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, body = hub.answer(path)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                hub.downloads += [path] * (status == 200 and "/resolve/" in path)
                self.wfile.write(body)

        do_HEAD = do_GET

        def do_POST(self):
            asked = self.rfile.read(int(self.headers["Content-Length"]))
            status, content = hub.take(urlsplit(self.path).path, asked, address)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # The libraries read their environment only when they are imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(hf_api.api, "endpoint", address)
        patch.setattr(transformers.utils.hub, "_hf_api", None)
        # Its retries would wait for half a minute.
        patch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        try:
            yield hub
        finally:
            server.shutdown()
