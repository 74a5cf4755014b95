"""A stand-in for the Hugging Face Hub, with a second server for its large files."""

import hashlib
import json
import re
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import loopback

REPOSITORY = "org/model"
PAGE = 2


def reply_with_range(exchange, data, headers=()):
    wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", exchange.headers.get("Range", ""))
    if not wanted:
        return exchange.reply(200, dict(headers), data)
    start, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
    if start >= len(data):
        return exchange.reply(416)
    headers = {**dict(headers), "Content-Range": f"bytes {start}-{last}/{len(data)}"}
    return exchange.reply(206, headers, data[start : last + 1])


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pt"))


def hash_of(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub:
    def __init__(self):
        self.branches, self.commits, self.blobs = {}, {}, {}
        self.token = None
        self.signature = "first-secret"
        self.site, self.storage = loopback.Server(self.answer), loopback.Server(self.serve_blob)

    def push(self, branch, folder):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in sorted(paths)}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        self.blobs.update({hash_of(name, data): data for name, data in files.items()})
        return commit

    def serve_blob(self, exchange):
        url = urlsplit(exchange.path)
        if url.query != f"signature={self.signature}":
            return exchange.reply(403)
        return reply_with_range(exchange, self.blobs[url.path[1:]])

    def answer(self, exchange):
        url = urlsplit(exchange.path)
        asked = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}/(\w+)/?([^/]*)/?(.*)", url.path)
        if not asked or (
            self.token and exchange.headers["Authorization"] != f"Bearer {self.token}"
        ):
            return exchange.reply(401, {"X-Error-Code": "GatedRepo" if asked else "RepoNotFound"})
        verb, revision, name = map(unquote, asked.groups())
        commit = self.branches.get(revision, revision)
        if verb == "refs":
            branches = [{"name": n, "targetCommit": c} for n, c in self.branches.items()]
            return exchange.reply(200, {}, json.dumps({"branches": branches, "tags": []}).encode())
        if commit not in self.commits:
            return exchange.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return exchange.reply(200, {}, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        if verb == "tree":
            return self.list_tree(exchange, commit, int(parse_qs(url.query).get("cursor", [0])[0]))
        return self.resolve(exchange, commit, name, is_second_step=bool(url.query))

    def list_tree(self, exchange, commit, start):
        files, items, headers = self.commits[commit], [], {}
        for name, data in list(files.items())[start : start + PAGE]:
            item = {"type": "file", "path": name, "size": len(data), "oid": hash_of("", data)}
            if is_large(name):
                item["lfs"] = {"oid": hash_of(name, data), "size": len(data), "pointerSize": 130}
            items.append(item)
        if start + PAGE < len(files):
            following = f"{self.site.url}{urlsplit(exchange.path).path}?cursor={start + PAGE}"
            headers["Link"] = f'<{following}>; rel="next"'
        exchange.reply(200, headers, json.dumps(items).encode())

    def resolve(self, exchange, commit, name, is_second_step):
        data = self.commits[commit][name]
        digest = hash_of(name, data)
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{digest}"'}
        if is_large(name):
            headers["X-Linked-Size"] = str(len(data))
            other_host = self.storage.url.replace("127.0.0.1", "localhost")
            headers["Location"] = f"{other_host}/{digest}?signature={self.signature}"
            return exchange.reply(302, headers)
        if not is_second_step:  # A small file redirects within the Hub.
            headers["Location"] = f"/{REPOSITORY}/resolve/{commit}/{quote(name)}?cached"
            return exchange.reply(307, headers)
        return reply_with_range(exchange, data, {**headers, "ETag": f'"{digest}"'})
