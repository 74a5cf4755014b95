"""A strict Google Cloud Storage in memory, and the servers that give its tokens.

It follows the JSON API's reference. It verifies tokens, conditions, checksums and the limit on a
compose, and rejects any parameter that it does not know.
"""

import base64
import hashlib
import itertools
import json
import re
import uuid
from dataclasses import dataclass
from datetime import datetime, timezone
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

import loopback
from buckets import MemoryBucket, Rejection

TOKEN_PATH = "/computeMetadata/v1/instance/service-accounts/default/token"
PARAMETERS = {"alt", "fields", "userProject", "prettyPrint", "projection", "uploadType", "name"}
PARAMETERS |= {"prefix", "delimiter", "maxResults", "pageToken", "rewriteToken"}
PARAMETERS |= {"ifGenerationMatch", "ifSourceGenerationMatch"}


def crc32c(data):
    return base64.b64encode(google_crc32c.Checksum(data).digest()).decode()


class Refusal(Rejection):
    def __init__(self, status, message):
        super().__init__(status, json.dumps({"error": {"code": status, "message": message}}))


@dataclass
class Stored:
    data: bytes
    resource: dict


class Request:
    def __init__(self, exchange):
        url = urlsplit(exchange.path)
        self.method, self.headers, self.body = exchange.command, exchange.headers, exchange.body
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.caller = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        self.is_write = self.method != "GET"
        # A name's own slashes have to be encoded.
        form = "(?:/upload|/download)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?"
        form += "(?:/(compose|rewriteTo)(?:/b/[^/]+/o/([^/]+))?)?"
        found = re.fullmatch(form, url.path)
        parts = [unquote(text or "") for text in found.groups()] if found else [""] * 4
        self.bucket, self.source, self.verb, target = parts
        self.key, self.resource = target or self.source or self.query.get("name", ""), {}
        if url.path.startswith("/upload"):
            self.verb = self.query.get("uploadType")
        if self.verb == "multipart":
            boundary = re.search('boundary="?([^"]+)', self.headers["Content-Type"])[1].encode()
            _, about, content, _ = (b"\r\n" + self.body).split(b"\r\n--" + boundary)
            self.resource = json.loads(about.partition(b"\r\n\r\n")[2])
            self.body = content.partition(b"\r\n\r\n")[2]
            self.key = self.key or self.resource["name"]

    def __repr__(self):
        return f"{self.method} {self.verb} {self.key}"


class GcsStandIn(MemoryBucket):
    """Its attributes switch Google's habits on."""

    scheme = "gs"

    def __init__(self):
        super().__init__(Request)
        self.limits_writes = False  # To one a second for each name.
        self.requester_pays = False
        self.is_public = False
        self.page_size, self.bytes_of_a_rewrite = 1000, 1 << 40
        self.token_life = 3600
        self.tokens, self.written = set(), {}
        self.generations = itertools.count(1_700_000_000_000_000)
        self.metadata_server = loopback.Server(self._give_machines_token)

    def __exit__(self, *details):
        super().__exit__(*details)
        self.metadata_server.__exit__(*details)

    def settings(self, endpoint=None):
        return {
            "CKAVG_GCS_ENDPOINT": endpoint or self.endpoint,
            "GCE_METADATA_HOST": self.metadata_server.url.removeprefix("http://"),
        }

    def settings_of(self, caller):
        """What has ckavg use a token of that name."""
        return {"GCE_METADATA_HOST": f"{self.settings()['GCE_METADATA_HOST']}/{caller}"}

    def new_token(self, text=None):
        """Gives the answer of a server of tokens."""
        self.tokens.add(token := text or f"secret-{uuid.uuid4().hex}")
        return json.dumps({"access_token": token, "expires_in": self.token_life}).encode()

    def _give_machines_token(self, exchange):
        if exchange.headers["Metadata-Flavor"] != "Google" or not exchange.path.endswith(
            TOKEN_PATH
        ):
            return exchange.reply(403)
        caller = exchange.path.removesuffix(TOKEN_PATH)[1:]
        return exchange.reply(200, {"Metadata-Flavor": "Google"}, self.new_token(caller))

    def unfinished_uploads(self):
        return [key for key in self.keys() if key.endswith(".ckavg-piece")]

    def put(self, key, data, resource=None, is_composite=False):
        time = datetime.fromtimestamp(self.now(), timezone.utc).isoformat(timespec="milliseconds")
        time = time.replace("+00:00", "Z")
        resource = {**(resource or {}), "name": key, "bucket": self.name, "size": str(len(data))}
        resource |= {"generation": str(next(self.generations)), "crc32c": crc32c(data)}
        resource |= {"timeCreated": time, "updated": time}
        if not is_composite:
            resource["md5Hash"] = base64.b64encode(hashlib.md5(data).digest()).decode()
        with self.lock:
            self.objects[key] = Stored(data, resource)
        return resource

    def delete(self, key):
        with self.lock:
            self.objects.pop(key, None)

    def _answer(self, request):
        is_open = self.is_public and not request.caller and not request.is_write
        if not is_open and request.caller not in self.tokens:
            raise Refusal(401, "Invalid Credentials")
        if request.bucket != self.name:
            raise Refusal(404, "The specified bucket does not exist.")
        if self.requester_pays and "userProject" not in request.query:
            raise Refusal(400, "Bucket is a requester pays bucket but no user project provided.")
        operation = {
            ("GET", "", False): self._list,
            ("GET", "", True): self._get,
            ("DELETE", "", True): self._delete,
            ("POST", "media", True): self._insert,
            ("POST", "multipart", True): self._insert,
            ("POST", "compose", True): self._compose,
            ("POST", "rewriteTo", True): self._rewrite,
        }.get((request.method, request.verb, bool(request.key)))
        if not operation or not PARAMETERS.issuperset(request.query):
            raise Refusal(400, "Invalid argument.")
        answer = operation(request)
        return answer if isinstance(answer, tuple) else (200, {}, json.dumps(answer))

    def _find(self, key):
        if key not in self.objects:
            raise Refusal(404, f"No such object: {self.name}/{key}")
        return self.objects[key]

    def _check_generation(self, key, wanted):
        there = self.objects[key].resource["generation"] if key in self.objects else "0"
        if wanted not in (None, there):
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def _check_may_change(self, request):
        self._check_generation(request.key, request.query.get("ifGenerationMatch"))
        if self.limits_writes and self.now() < self.written.get(request.key, 0) + 1:
            raise Refusal(429, "The object exceeded the rate limit for object mutation operations.")
        self.written[request.key] = self.now()

    def _store(self, request, data, resource, is_composite=False):
        if resource.get("crc32c", crc32c(data)) != crc32c(data):
            raise Refusal(400, "Provided CRC32C doesn't match calculated CRC32C.")
        self._check_may_change(request)
        return self.put(request.key, data, resource, is_composite)

    def _get(self, request):
        there = self._find(request.key)
        self._check_generation(request.key, request.query.get("ifGenerationMatch"))
        if request.query.get("alt") != "media":
            return there.resource
        headers = {"X-Goog-Generation": there.resource["generation"]}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
        if not wanted or there.resource.get("contentEncoding") == "gzip":
            return 200, headers, there.data
        first, last = int(wanted[1]), min(int(wanted[2]), len(there.data) - 1)
        if first > last:
            raise Refusal(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {first}-{last}/{len(there.data)}"
        return 206, headers, there.data[first : last + 1]

    def _delete(self, request):
        self._find(request.key)
        self._check_may_change(request)
        self.delete(request.key)
        return 204, {}, b""

    def _insert(self, request):
        return self._store(request, request.body, request.resource)

    @staticmethod
    def _json_in(request):
        if not request.headers["Content-Type"].startswith("application/json"):
            raise Refusal(400, "The body must be JSON.")
        return json.loads(request.body)

    def _compose(self, request):
        asked = self._json_in(request)
        if not 1 <= len(asked["sourceObjects"]) <= 32:
            raise Refusal(400, "The number of source components must be from 1 to 32.")
        data = b"".join(self._find(source["name"]).data for source in asked["sourceObjects"])
        return self._store(request, data, asked["destination"], is_composite=True)

    def _rewrite(self, request):
        source = self._find(request.source)
        self._check_generation(request.source, request.query.get("ifSourceGenerationMatch"))
        done = int(request.query.get("rewriteToken", 0)) + self.bytes_of_a_rewrite
        if done < len(source.data):
            return {"done": False, "totalBytesRewritten": str(done), "rewriteToken": str(done)}
        is_composite = "md5Hash" not in source.resource
        resource = self._store(request, source.data, self._json_in(request), is_composite)
        return {"done": True, "totalBytesRewritten": resource["size"], "resource": resource}

    def _list(self, request):
        prefix, delimiter = request.query.get("prefix", ""), request.query.get("delimiter")
        entries = {}
        for key in self.keys(prefix):
            if delimiter and delimiter in key[len(prefix) :]:
                entries[key[: key.index(delimiter, len(prefix)) + 1]] = None
            else:
                entries[key] = self.objects[key].resource
        after = bytes.fromhex(request.query.get("pageToken", "")).decode()
        names = sorted(name for name in entries if name > after)
        page = names[: min(int(request.query.get("maxResults", 1000)), self.page_size)]
        answer = {
            "kind": "storage#objects",
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page != names and page[-1].encode().hex(),
        }
        return {field: value for field, value in answer.items() if value}
