"""As much of the Hub's API as huggingface_hub uses to create, fill and download a model repository, or read data."""

import base64
import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_may_write"


class MockHub:
    """Pass it to `serving`. `cut_uploads` refuses large files, and `corrupts` stores the weights with a bit flipped."""

    def __init__(self):
        self.files, self.private, self.large, self.uploads = {}, {}, {}, 0
        self.cut_uploads = self.corrupts = False

    def commit_of(self, repo):
        return hashlib.sha1(b"".join(self.files[repo].values())).hexdigest()

    def __call__(self, method, target, headers, body):
        path, url = unquote(urlsplit(target).path), f"http://{headers['Host']}"
        if path.startswith("/large/"):
            if self.cut_uploads:
                return 400, {"error": "the connection was reset"}, {}
            self.large[path.rpartition("/")[2]], self.uploads = body, self.uploads + 1
            return 200, {}, {}
        if headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}, {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            status = 409 if repo in self.files else 200
            self.files.setdefault(repo, {})
            self.private.setdefault(repo, request.get("visibility") == "private")
            return status, {"url": f"{url}/{repo}"}, {}
        repo, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*|)", path).groups()
        if repo not in self.files:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        return self.write(repo, rest, body, url) if method == "POST" else self.read(repo, rest)

    def write(self, repo, rest, body, url):
        if rest.startswith("/preupload"):
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".gguf")) else "regular" for name in names}
            return 200, {"files": [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]}, {}
        if rest.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for one in objects:
                if one["oid"] not in self.large:
                    one["actions"] = {"upload": {"href": f"{url}/large/{one['oid']}"}}
            return 200, {"objects": objects}, {}
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                self.files[repo][value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                content = self.large[value["oid"]]
                self.files[repo][value["path"]] = content[:-1] + bytes([content[-1] ^ self.corrupts])
            elif line["key"] == "deletedFile":
                del self.files[repo][value["path"]]
        commit = self.commit_of(repo)
        return 200, {"commitOid": commit, "commitUrl": f"{url}/{repo}/commit/{commit}"}, {}

    def read(self, repo, rest):
        files, commit = self.files[repo], self.commit_of(repo)
        if rest.startswith("/resolve/"):
            if (content := files.get(rest.split("/", 3)[3])) is None:
                return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return 200, content, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if rest.startswith("/tree/"):
            if rest.count("/") > 2:
                return 404, {}, {"X-Error-Code": "EntryNotFound"}
            described = [(name, len(content), hashlib.sha1(content).hexdigest()) for name, content in files.items()]
            return 200, [{"type": "file", "path": name, "size": size, "oid": oid} for name, size, oid in described], {}
        siblings = [{"rfilename": name} for name in files]
        return 200, {"id": repo, "sha": commit, "private": self.private[repo], "siblings": siblings}, {}


class MockDataHub:
    """Serves a folder as the data set me/speech. `refuse(path)` may give a reply to send in place of the real one."""

    COMMIT = "c" * 40

    def __init__(self, folder, refuse=lambda path: None):
        self.folder, self.refuse, self.asked = folder, refuse, []

    def describe(self, path):
        name = str(path.relative_to(self.folder))
        kind = "directory" if path.is_dir() else "file"
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": hashlib.sha1(name.encode()).hexdigest()}

    def __call__(self, method, target, headers, body):
        path = unquote(urlsplit(target).path)
        self.asked.append(path)
        return self.refuse(path) or self.read(path, target, headers, body)

    def read(self, path, target, headers, body):
        if not (match := re.fullmatch(r"(?:/api)?/datasets/me/speech(?:/([\w-]+)/\w+/?(.*))?", path)):
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        route, place = match[1], self.folder / (match[2] or "")
        if not place.exists():
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.COMMIT}
        if route == "resolve":
            content, span = place.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or "")
            about = {"X-Repo-Commit": self.COMMIT, "ETag": f'"{self.describe(place)["oid"]}"'}
            return (206, content[int(span[1]) : int(span[2]) + 1], about) if span else (200, content, about)
        if route == "tree":
            return 200, list(map(self.describe, place.glob("**/*" if "recursive=true" in target.lower() else "*"))), {}
        if route == "paths-info":
            named = (self.folder / name for name in parse_qs(body.decode())["paths"])
            return 200, [self.describe(one) for one in named if one.exists()], {}
        return 200, {"id": "me/speech", "sha": self.COMMIT}, {}
