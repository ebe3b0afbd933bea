"""A Hugging Face Hub on loopback, for the real client: repos with history and LFS, and buckets.

`fault` is asked about every request, and may return a status to answer with, or "hang".
As the Hub does, it refuses an expired token even on public data, says in a header how long a rate
limit lasts, takes a limited number of files in a commit, and has the client heed a .gitignore.
"""

import base64
import contextlib
import hashlib
import json
import re
import shutil
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_" + "w" * 30
READ_TOKEN = "hf_" + "r" * 30
EXPIRED_TOKEN = "hf_" + "x" * 30
_MOST_FILES_A_COMMIT = 100
_LARGE = (".safetensors", ".gz", ".parquet", ".bin")
_DATE = "2026-01-01T00:00:00.000Z"
_REPO = r"/api/(?P<kind>models|datasets)/(?P<name>[^/]+/[^/]+)"
_BUCKET = r"/api/buckets/(?P<name>[^/]+/[^/]+)"
_ROUTES = [
    ("POST", r"/api/repos/create", "create"),
    ("POST", r"/api/validate-yaml", "validate"),
    ("GET", r"/stalled-xet/token", "stalled_xet_token"),
    ("GET", r"/stalled-xet/.+", "stalled_xet"),
    ("GET", r"/api/buckets/.*/xet-(read|write)-token", "xet_token"),
    ("GET", _REPO + r"(/revision/(?P<revision>.+))?", "info"),
    ("GET", _REPO + r"/tree/(?P<revision>[^/]+)(/(?P<path>.*))?", "tree"),
    ("POST", _REPO + r"/paths-info/(?P<revision>.+)", "paths_info"),
    ("GET", _REPO + r"/commits/.+", "commits"),
    ("POST", _REPO + r"/preupload/.+", "preupload"),
    ("POST", _REPO + r"/commit/.+", "commit"),
    ("POST", _REPO + r"/super-squash/.+", "squash"),
    ("GET", _REPO + r"/lfs-files", "large_files"),
    ("POST", _REPO + r"/lfs-files/batch", "free"),
    ("POST", r"/(?P<name>[^/]+/[^/]+)\.git/info/lfs/objects/batch", "lfs_batch"),
    ("PUT", r"/upload/(?P<name>[^/]+/[^/]+)/(?P<oid>\w+)", "put"),
    ("POST", _BUCKET, "create_bucket"),
    ("POST", _BUCKET + "/batch", "bucket_batch"),
    ("POST", _BUCKET + "/paths-info", "bucket_paths"),
    ("GET", _BUCKET + "/tree", "bucket_tree"),
    ("HEAD", r"/buckets/(?P<name>[^/]+/[^/]+)/resolve/(?P<path>.+)", "bucket_head"),
    (
        "HEAD GET",
        r"/((?P<kind>datasets)/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
        "resolve",
    ),
]


class HttpError(Exception):
    def __init__(self, status, code="", message="", headers=None):
        self.reply = status, {"error": message or code}, {"X-Error-Code": code, **(headers or {})}


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Repo:
    commits: list = field(default_factory=list)  # of (sha, title, {path: hash})
    blobs: dict = field(default_factory=dict)
    large: dict = field(default_factory=dict)  # the first path of each LFS hash
    gated: bool = False
    xet: bool = False  # whether large files are read through Xet, from a store that never answers

    def commit(self, title, changes):
        """A value is content, the hash of an uploaded blob, or None to delete."""
        files = dict(self.commits[-1][2]) if self.commits else {}
        for path, value in changes.items():
            if isinstance(value, bytes):
                self.blobs[_sha256(value)] = value
                value = _sha256(value)
            if (value is None and path not in files) or (value and value not in self.blobs):
                raise HttpError(404, "EntryNotFound")
            files[path] = value
            if value and path.endswith(_LARGE):
                self.large.setdefault(value, path)
        files = {path: digest for path, digest in files.items() if digest}
        self.commits.append((_sha256(uuid.uuid4().bytes)[:40], title, files))

    def squash(self, title):
        self.commit(title, {})
        del self.commits[:-1]

    def at(self, revision=None):
        for sha, _, files in reversed(self.commits):
            if revision in (None, "main", sha):
                return sha, files
        raise HttpError(404, "RevisionNotFound")

    def read(self, path):
        return self.blobs[self.at()[1][path]]

    def entry(self, path, digest):
        size = len(self.blobs.get(digest, b""))
        lfs = (
            {"lfs": {"oid": digest, "size": size, "pointerSize": 130}}
            if digest in self.large
            else {}
        )
        return {"type": "file", "path": path, "size": size, "oid": digest[:40], **lfs}


class Hub:
    def __init__(self, scratch):
        self.scratch, self.repos, self.buckets = Path(scratch), {}, {}
        self.fault = lambda route, path: None
        self.requests, self._contents = [], {}
        self.limited_until = 0.0  # before which every request is answered with 429
        self.seconds_per_megabyte = 0.0  # that a reply's body takes
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self._server.handle_error = lambda *_: None  # a client that was killed
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._written, self._stores = [], {}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def env(self, token=TOKEN, timeout=20):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": tempfile.mkdtemp(dir=self.scratch),
            "HF_TOKEN": token,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_XET_TELEMETRY_ENABLED": "false",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "CLANKER_HUB_TIMEOUT": str(timeout),
        }

    def add_repo(self, name, files, kind="models"):
        repo = self.repos[kind, name] = Repo()
        repo.commit("initial commit", files)
        return repo

    def files(self, name):
        """What the repo's head and the bucket of that name hold, by path."""
        with self._lock:
            repo = self.repos.get(("models", name))
            held = {path: repo.blobs.get(d) for path, d in repo.at()[1].items()} if repo else {}
            return held | {
                path: self._contents[x] for path, x in self.buckets.get(name, {}).items()
            }

    def steps(self, name):
        manifests = (c for path, c in self.files(name).items() if path.endswith("/manifest.json"))
        return sorted(json.loads(content)["counters"]["step"] for content in manifests)

    def stored_bytes(self, name):
        """As the quota counts: all of history, and large files until they are freed."""
        repo = self.repos["models", name]
        digests = {d for *_, files in repo.commits for d in files.values()} | set(repo.large)
        in_bucket = sum(len(self._contents[x]) for x in self.buckets.get(name, {}).values())
        return in_bucket + sum(len(repo.blobs.get(digest, b"")) for digest in digests)

    def squash_under_readers(self, name):
        """From now on, the history is squashed just before the first listing, and before the first
        read of each file: after the reader has chosen its revision."""
        seen = set()

        def squash(route, path):
            asked = (route, path.partition("/clanker/")[2])
            if route in ("tree", "resolve") and asked not in seen:
                seen.add(asked)
                with self._lock:
                    self.repos["models", name].squash("clanker: squash the history")

        self.fault = squash

    def answer(self, method, url, headers, body):
        path = unquote(url.path)
        for methods, pattern, route in _ROUTES:
            if method in methods and (match := re.fullmatch(pattern, path)):
                self.requests.append((method, route, path))
                self._admit(headers)
                fault = "hang" if route == "stalled_xet" else self.fault(route, path)
                if fault == "hang":
                    self._closed.wait(120)
                if fault and fault != "lose the reply":
                    status, message = fault if isinstance(fault, tuple) else (fault, "A fault")
                    raise HttpError(503 if status == "hang" else status, message=message)
                writes = (
                    method == "POST"
                    and route not in ("create", "create_bucket")
                    and "paths" not in route
                )
                if writes and headers.get("Authorization") != f"Bearer {TOKEN}":
                    raise HttpError(403, message="This token cannot write")
                with self._lock:
                    request = {"body": body, "query": parse_qs(url.query), "headers": headers}
                    reply = getattr(self, f"_{route}")(**match.groupdict(), **request)
                if fault:
                    raise HttpError(503)
                return reply if isinstance(reply, tuple) else (200, reply, {})
        raise HttpError(404, "EntryNotFound")

    def _admit(self, headers):
        if (seconds := self.limited_until - time.time()) > 0:
            limit = {"RateLimit": f'"api";r=0;t={int(seconds)}'}
            raise HttpError(429, message="Too many requests", headers=limit)
        if headers.get("Authorization") == f"Bearer {EXPIRED_TOKEN}":
            raise HttpError(401, message="The access token has expired")

    def _repo(self, kind, name):
        if (repo := self.repos.get((kind or "models", name))) is None:
            raise HttpError(404, "RepoNotFound")
        if repo.gated:
            raise HttpError(403, "GatedRepo")
        return repo

    def _create(self, body, **_):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        exists = ("models", name) in self.repos
        if not exists:
            assert asked.get("private") or asked.get("visibility") == "private"
            self.add_repo(name, {".gitattributes": b"*.safetensors filter=lfs\n"})
        return 409 if exists else 200, {"url": f"{self.url}/{name}"}, {}

    def _validate(self, **_):
        return {}

    def _info(self, kind, name, revision, **_):
        sha, files = self._repo(kind, name).at(revision)
        return {
            "id": name,
            "sha": sha,
            "private": True,
            "siblings": [{"rfilename": p} for p in files],
        }

    def _tree(self, kind, name, revision, path, query, **_):
        repo, prefix = self._repo(kind, name), f"{path}/" if path else ""
        files = {p: d for p, d in repo.at(revision)[1].items() if p.startswith(prefix)}
        if path and not files:
            raise HttpError(404, "EntryNotFound")
        folders = {str(f) for p in files for f in Path(p).parents if str(f).startswith(prefix)} - {
            "."
        }
        entries = [
            {"type": "directory", "path": folder, "oid": "0" * 40} for folder in sorted(folders)
        ]
        entries += [repo.entry(*pair) for pair in files.items()]
        recursive = query.get("recursive", [""])[0].lower() in ("true", "1")
        return [entry for entry in entries if recursive or "/" not in entry["path"][len(prefix) :]]

    def _paths_info(self, kind, name, revision, body, **_):
        wanted = parse_qs(body.decode()).get("paths", [])
        everything = self._tree(kind, name, revision, None, {"recursive": ["true"]})
        return [entry for entry in everything if entry["path"] in wanted]

    def _commits(self, kind, name, **_):
        commits = reversed(self._repo(kind, name).commits)
        return [
            {"id": s, "title": t, "message": "", "authors": [], "date": _DATE}
            for s, t, _ in commits
        ]

    def _preupload(self, kind, name, body, **_):
        repo, asked = self._repo(kind, name), json.loads(body)
        hosted = repo.read(".gitignore").decode() if ".gitignore" in repo.at()[1] else ""
        patterns = (asked.get("gitIgnore") or hosted).splitlines()
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(_LARGE) else "regular",
                "shouldIgnore": any(map(Path(path).match, patterns)),
            }
            for path in (file["path"] for file in asked["files"])
        ]
        return {"files": files}

    def _lfs_batch(self, name, body, **_):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in self._repo(None, name).blobs:
                each["actions"] = {"upload": {"href": f"{self.url}/upload/{name}/{each['oid']}"}}
        return {"objects": objects}

    def _put(self, name, oid, body, **_):
        if _sha256(body) != oid:
            raise HttpError(400)
        self._repo(None, name).blobs[oid] = body
        return {}

    def _commit(self, kind, name, body, **_):
        repo, (header, *lines) = self._repo(kind, name), map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") not in (None, repo.at()[0]):
            raise HttpError(412)
        if len(lines) > _MOST_FILES_A_COMMIT:
            raise HttpError(413, message="Too many files in one commit")
        values = [line["value"] for line in lines]
        changes = {
            v["path"]: base64.b64decode(v["content"]) if "content" in v else v.get("oid")
            for v in values
        }
        repo.commit(header["value"]["summary"], changes)
        return {"commitOid": repo.at()[0], "commitUrl": f"{self.url}/{name}/commit/{repo.at()[0]}"}

    def _squash(self, kind, name, body, **_):
        self._repo(kind, name).squash(json.loads(body)["message"])
        return {}

    def _large_files(self, kind, name, **_):
        repo = self._repo(kind, name)
        return [
            {
                "fileOid": d,
                "oid": d[:40],
                "filename": path,
                "size": len(repo.blobs[d]),
                "pushedAt": _DATE,
            }
            for d, path in repo.large.items()
        ]

    def _free(self, kind, name, body, **_):
        repo = self._repo(kind, name)
        for digest in json.loads(body)["deletions"]["sha"]:  # by hash, so at the head too
            del repo.blobs[digest], repo.large[digest]
        return {}

    def _resolve(self, kind, name, revision, path, headers, **_):
        repo = self._repo(kind, name)
        sha, files = repo.at(revision)
        if files.get(path) not in repo.blobs:
            raise HttpError(404, "EntryNotFound")
        content, known = repo.blobs[files[path]], {"X-Repo-Commit": sha, "ETag": f'"{files[path]}"'}
        if repo.xet and path.endswith(_LARGE):
            known["X-Xet-Hash"] = files[path]
            known["X-Xet-Refresh-Route"] = f"{self.url}/stalled-xet/token"
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            return 206, content[int(match[1]) : int(match[2] or len(content)) + 1], known
        return 200, content, known

    def _xet_token(self, query, **_):
        """A local Xet store admits one process at a time, so each transfer gets its own."""
        store = self.scratch / f"cas-{uuid.uuid4().hex}"
        if "hash" in query:
            shutil.copytree(self._stores[query["hash"][0]], store)
        else:
            self._written.append(store)
        return self._xet_access(f"local://{store}")

    def _stalled_xet_token(self, **_):
        return self._xet_access(f"{self.url}/stalled-xet")

    def _xet_access(self, url):
        expiry = 9999999999
        headers = {
            "X-Xet-Cas-Url": url,
            "X-Xet-Access-Token": "x",
            "X-Xet-Token-Expiration": expiry,
        }
        return 200, {"casUrl": url, "accessToken": "x", "exp": expiry}, headers

    def _bucket(self, name):
        if name not in self.buckets:
            raise HttpError(404, "RepoNotFound")
        return self.buckets[name]

    def _create_bucket(self, name, **_):
        self.buckets.setdefault(name, {})
        return {"url": f"{self.url}/buckets/{name}"}

    def _bucket_batch(self, name, body, **_):
        for line in map(json.loads, body.splitlines()):
            if line["type"] == "deleteFile":
                self._bucket(name).pop(line["path"], None)
            else:
                self._contents[line["xetHash"]] = self._from_cas(line["xetHash"])
                self._bucket(name)[line["path"]] = line["xetHash"]
        return {}

    def _from_cas(self, xet_hash):
        import hf_xet

        if xet_hash in self._contents:
            return self._contents[xet_hash]
        for store in filter(Path.exists, reversed(self._written)):
            copy = shutil.copytree(store, self.scratch / f"copy-{uuid.uuid4().hex}")
            with contextlib.suppress(RuntimeError, OSError):
                with hf_xet.XetSession().new_file_download_group(
                    endpoint=f"local://{copy}"
                ) as group:
                    group.start_download_file(hf_xet.XetFileInfo(xet_hash), str(copy / "file"))
                self._stores[xet_hash] = store
                return (copy / "file").read_bytes()
        raise HttpError(400, message="That file was never uploaded")

    def _bucket_tree(self, name, **_):
        files = self._bucket(name).items()
        return [
            {"type": "file", "path": p, "size": len(self._contents[x]), "xetHash": x}
            for p, x in files
        ]

    def _bucket_paths(self, name, body, **_):
        return [
            entry for entry in self._bucket_tree(name) if entry["path"] in json.loads(body)["paths"]
        ]

    def _bucket_head(self, name, path, **_):
        if (xet_hash := self._bucket(name).get(path)) is None:
            raise HttpError(404, "EntryNotFound")
        route, size = (
            f"{self.url}/api/buckets/{name}/xet-read-token?hash={xet_hash}",
            len(self._contents[xet_hash]),
        )
        return (
            200,
            b"",
            {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": route, "X-Linked-Size": size},
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        try:
            status, reply, headers = self.server.hub.answer(
                self.command, urlsplit(self.path), self.headers, body
            )
        except HttpError as error:
            status, reply, headers = error.reply
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        for start in range(0, len(content) if self.command != "HEAD" else 0, 10**6):
            time.sleep(self.server.hub.seconds_per_megabyte if start else 0)
            self.wfile.write(content[start : start + 10**6])

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass
