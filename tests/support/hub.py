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
        signed = {name: values[0] for name, values in parse_qs(url.query).items()}
        is_other_range = signed.get("range") not in (None, exchange.headers["Range"])
        if signed["signature"] != self.signature or is_other_range:
            return exchange.reply(403)
        return reply_with_range(exchange, self.blobs[url.path[1:]])

    def answer(self, exchange):
        url = urlsplit(exchange.path)
        asked = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}/(\w+)/?([^/]*)/?(.*)", url.path)
        is_let_in = not self.token or exchange.headers["Authorization"] == f"Bearer {self.token}"
        if not asked or not (is_let_in or url.path.startswith("/api/")):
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
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            return self.list_tree(exchange, commit, start, is_let_in)
        return self.resolve(exchange, commit, name, is_second_step=bool(url.query))

    def list_tree(self, exchange, commit, start, is_let_in):
        """Anyone may list a gated repository, but is not shown the hashes of its large files."""
        files, items, headers = self.commits[commit], [], {}
        for name, data in list(files.items())[start : start + PAGE]:
            item = {"type": "file", "path": name, "size": len(data), "oid": hash_of("", data)}
            if is_large(name):
                oid = hash_of(name, data) if is_let_in else "*" * 64
                item["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 130}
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
            if "Range" in exchange.headers:  # The link then serves that range alone.
                headers["Location"] += f"&range={quote(exchange.headers['Range'])}"
            return exchange.reply(302, headers)
        if not is_second_step:  # A small file redirects within the Hub.
            headers["Location"] = f"/{REPOSITORY}/resolve/{commit}/{quote(name)}?cached"
            return exchange.reply(307, headers)
        return reply_with_range(exchange, data, {**headers, "ETag": f'"{digest}"'})
