"""A strict S3 server in memory, with the habits of the real services as switches.

It follows the services' API references. It verifies signatures, checksums, part sizes and
conditions, and answers NotImplemented to any operation that it does not know.
"""

import base64
import hashlib
import hmac
import re
import uuid
import zlib
from dataclasses import dataclass, field
from datetime import datetime, timezone
from email.utils import formatdate
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import loopback
from buckets import MemoryBucket, Rejection

BUCKET = MemoryBucket.name
SMALLEST_PART = 5 << 20


@dataclass(frozen=True)
class Habits:
    """The defaults are those of AWS."""

    # The operations that heed If-Match and If-None-Match. The others ignore them.
    conditional: tuple = ("put", "copy", "complete", "delete")
    # A write or a deletion of the key since a multipart upload began defeats the upload.
    uploads_can_be_overtaken: bool = True
    refuses_conditions_on_completion: bool = False
    needs_bare_etag_on_put: bool = False
    has_full_object_crc32: bool = True
    has_checksums: bool = True
    needs_equal_parts: bool = False
    copies_parts: bool = True
    copies_objects: bool = True
    keeps_metadata: bool = True
    rewrites_accept_encoding: bool = False
    status_of_a_range: int = 206
    status_of_not_implemented: int = 501


AWS = Habits()
R2 = Habits(
    conditional=("put", "complete"),
    uploads_can_be_overtaken=False,
    has_full_object_crc32=False,
    needs_equal_parts=True,
)
CEPH = Habits(conditional=("put",), uploads_can_be_overtaken=False, needs_bare_etag_on_put=True)
GCS = Habits(
    conditional=(),
    uploads_can_be_overtaken=False,
    refuses_conditions_on_completion=True,
    copies_parts=False,
    rewrites_accept_encoding=True,
    status_of_not_implemented=400,
)
RCLONE = Habits(conditional=(), uploads_can_be_overtaken=False, status_of_a_range=200)


class Refusal(Rejection):
    def __init__(self, status, code, message=""):
        super().__init__(status, xml("Error", {"Code": code, "Message": message}))


@dataclass
class Stored:
    data: bytes
    etag: str
    written: float
    headers: dict


@dataclass
class Multipart:
    key: str
    headers: dict
    checksum_type: str
    started: float
    parts: dict = field(default_factory=dict)
    is_overtaken: bool = False


class Request:
    def __init__(self, exchange):
        url = urlsplit(exchange.path)
        self.method, self.headers, self.body = exchange.command, exchange.headers, exchange.body
        self.path = unquote(url.path)
        self.bucket, _, self.key = self.path[1:].partition("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.caller = "".join(re.findall("Credential=([^/]*)", self.headers["Authorization"] or ""))

    @property
    def is_write(self):
        return self.method not in ("GET", "HEAD")

    def __repr__(self):
        return f"{self.method} {self.key} {sorted(self.query)}"


def xml(name, fields, *children):
    inside = "".join(f"<{tag}>{escape(str(text))}</{tag}>" for tag, text in fields.items())
    return f"<{name}>{inside}{''.join(children)}</{name}>"


def md5(data):
    return hashlib.md5(data).hexdigest()


def crc32(data):
    return base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode()


def iso_time(seconds):
    return datetime.fromtimestamp(int(seconds), timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.000Z")


class StandIn(MemoryBucket):
    def __init__(self, habits=AWS):
        super().__init__(Request)
        self.habits, self.uploads = habits, {}
        self.secrets = {loopback.KEY: loopback.SECRET}

    def settings_of(self, caller):
        """What has ckavg sign with keys of that name."""
        self.secrets[caller] = loopback.SECRET
        return {"AWS_ACCESS_KEY_ID": caller}

    def restore(self, objects):
        super().restore(objects)
        self.uploads = {}

    def unfinished_uploads(self):
        return list(self.uploads)

    def put(self, key, data, headers=None, etag=None):
        with self.lock:
            self._overtake(key)
            kept = (headers or {}) if self.habits.keeps_metadata else {}
            self.objects[key] = Stored(data, etag or md5(data), self.now(), kept)
            return self.objects[key]

    def delete(self, key):
        with self.lock:
            self._overtake(key)
            self.objects.pop(key, None)

    def _overtake(self, key):
        for upload in self.uploads.values():
            upload.is_overtaken |= upload.key == key and self.habits.uploads_can_be_overtaken

    def _answer(self, request):
        self._check_signature(request)
        if request.bucket != BUCKET:
            raise Refusal(404, "NoSuchBucket")
        if not self.habits.has_checksums and "x-amz-checksum" in str(request.headers).lower():
            raise self._not_implemented()
        return self._operation(request)(request)

    def _not_implemented(self):
        return Refusal(self.habits.status_of_not_implemented, "NotImplemented")

    def _operation(self, request):
        selectors = [name for name in ("uploads", "uploadId", "list-type") if name in request.query]
        operation = {
            ("HEAD", False): lambda request: (200, {}, b""),
            ("GET", False, "list-type"): self._list,
            ("GET", False, "uploads"): self._list_uploads,
            ("GET", True): self._get,
            ("HEAD", True): self._get,
            ("PUT", True): self._put,
            ("DELETE", True): self._delete,
            ("POST", True, "uploads"): self._start_upload,
            ("PUT", True, "uploadId"): self._put_part,
            ("POST", True, "uploadId"): self._complete,
            ("DELETE", True, "uploadId"): self._abort,
        }.get((request.method, bool(request.key), *selectors))
        if not operation:
            raise self._not_implemented()
        return operation

    def _check_signature(self, request):
        """Signature version 4."""
        form = r"AWS4-HMAC-SHA256 Credential=[^/]*/(\S*), ?SignedHeaders=(\S*), ?Signature=(\w*)"
        found = re.fullmatch(form, request.headers["Authorization"] or "")
        if not found:
            raise Refusal(403, "AccessDenied")
        if request.caller not in self.secrets:
            raise Refusal(403, "InvalidAccessKeyId")
        scope, signed, signature = found.groups()
        values = {name.lower(): " ".join(text.split()) for name, text in request.headers.items()}
        if any(name.startswith("x-amz-") and name not in signed.split(";") for name in values):
            raise Refusal(403, "AccessDenied", "There were headers which were not signed")
        if self.habits.rewrites_accept_encoding:
            values["accept-encoding"] = values.get("accept-encoding", "") + ",gzip(gfe)"
        query = (f"{quote(k, '')}={quote(v, '')}" for k, v in sorted(request.query.items()))
        lines = [request.method, quote(request.path), "&".join(query)]
        lines += [f"{name}:{values.get(name, '')}" for name in signed.split(";")]
        lines += ["", signed, values["x-amz-content-sha256"]]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        key = ("AWS4" + self.secrets[request.caller]).encode()
        text = f"AWS4-HMAC-SHA256\n{values['x-amz-date']}\n{scope}\n{digest}"
        for step in [*scope.split("/"), text]:
            key = hmac.digest(key, step.encode(), "sha256")
        if key.hex() != signature:
            raise Refusal(403, "SignatureDoesNotMatch")

    def _check_conditions(self, request, operation):
        if operation not in self.habits.conditional:
            return
        there, wanted = self.objects.get(request.key), request.headers["If-Match"]
        if wanted and not there:
            raise Refusal(404, "NoSuchKey")
        if wanted and not (operation == "put" and self.habits.needs_bare_etag_on_put):
            wanted = wanted.strip('"')
        if (wanted and wanted != there.etag) or (there and request.headers["If-None-Match"] == "*"):
            raise Refusal(412, "PreconditionFailed")

    def _content(self, request):
        """The request's body, or the bytes that it asks to have copied."""
        headers = request.headers
        if "x-amz-copy-source" not in headers:
            if headers.get("x-amz-checksum-crc32", crc32(request.body)) != crc32(request.body):
                raise Refusal(400, "BadDigest")
            return request.body
        source = self._find(unquote(headers["x-amz-copy-source"]).lstrip("/").partition("/")[2])
        if headers.get("x-amz-copy-source-if-match", source.etag).strip('"') != source.etag:
            raise Refusal(412, "PreconditionFailed")
        if "x-amz-copy-source-range" not in headers:
            return source.data
        first, last = map(int, re.findall(r"\d+", headers["x-amz-copy-source-range"]))
        if not first <= last < len(source.data):
            raise Refusal(400, "InvalidArgument")
        if len(source.data) <= SMALLEST_PART:
            raise Refusal(400, "InvalidRequest", "The copy source is not a byte-range copy source")
        return source.data[first : last + 1]

    def _find(self, key):
        if key not in self.objects:
            raise Refusal(404, "NoSuchKey")
        return self.objects[key]

    @staticmethod
    def _metadata(request):
        return {k: v for k, v in request.headers.items() if k.lower().startswith("x-amz-meta-")}

    def _get(self, request):
        there = self._find(request.key)
        if request.headers.get("If-Match", there.etag).strip('"') != there.etag:
            raise Refusal(412, "PreconditionFailed")
        headers = {
            **there.headers,
            "ETag": f'"{there.etag}"',
            "Last-Modified": formatdate(there.written, usegmt=True),
        }
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
        if not wanted:
            return 200, headers, there.data
        first, last = int(wanted[1]), min(int(wanted[2]), len(there.data) - 1)
        if first > last:
            raise Refusal(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{last}/{len(there.data)}"
        return self.habits.status_of_a_range, headers, there.data[first : last + 1]

    def _put(self, request):
        if "x-amz-copy-source" not in request.headers:
            data = self._content(request)
            self._check_conditions(request, "put")
            stored = self.put(request.key, data, self._metadata(request))
            return 200, {"ETag": f'"{stored.etag}"'}, b""
        if not self.habits.copies_objects:
            raise self._not_implemented()
        data = self._content(request)
        self._check_conditions(request, "copy")
        replaces = request.headers["x-amz-metadata-directive"] == "REPLACE"
        stored = self.put(request.key, data, self._metadata(request) if replaces else {})
        return 200, {}, xml("CopyObjectResult", {"ETag": f'"{stored.etag}"'})

    def _delete(self, request):
        self._check_conditions(request, "delete")
        self.delete(request.key)
        return 204, {}, b""

    def _start_upload(self, request):
        has_crc32 = request.headers["x-amz-checksum-algorithm"] == "CRC32"
        kind = request.headers.get("x-amz-checksum-type", "COMPOSITE" if has_crc32 else "")
        if kind == "FULL_OBJECT" and not self.habits.has_full_object_crc32:
            raise self._not_implemented()
        name = uuid.uuid4().hex
        self.uploads[name] = Multipart(request.key, self._metadata(request), kind, self.now())
        return 200, {}, xml("InitiateMultipartUploadResult", {"UploadId": name})

    def _upload_of(self, request):
        upload = self.uploads.get(request.query["uploadId"])
        if not upload or upload.key != request.key:
            raise Refusal(404, "NoSuchUpload")
        return upload

    def _put_part(self, request):
        upload, number = self._upload_of(request), int(request.query["partNumber"])
        is_copy = "x-amz-copy-source" in request.headers
        if is_copy and not self.habits.copies_parts:
            raise self._not_implemented()
        if not 1 <= number <= 10_000:
            raise Refusal(400, "InvalidArgument")
        if upload.checksum_type and not is_copy and "x-amz-checksum-crc32" not in request.headers:
            raise Refusal(400, "InvalidRequest", "Checksum Type mismatch occurred")
        upload.parts[number] = self._content(request)
        etag = f'"{md5(upload.parts[number])}"'
        return (
            (200, {}, xml("CopyPartResult", {"ETag": etag}))
            if is_copy
            else (200, {"ETag": etag}, b"")
        )

    def _listed_parts(self, request, upload):
        parts, previous = [], 0
        for element in ElementTree.fromstring(request.body):
            stated = {child.tag.rpartition("}")[2]: child.text for child in element}
            number = int(stated["PartNumber"])
            if number <= previous:
                raise Refusal(400, "InvalidPartOrder")
            part, previous = upload.parts.get(number), number
            if part is None or stated["ETag"].strip('"') != md5(part):
                raise Refusal(400, "InvalidPart")
            is_needed = upload.checksum_type == "COMPOSITE" or "ChecksumCRC32" in stated
            if is_needed and stated.get("ChecksumCRC32") != crc32(part):
                raise Refusal(400, "InvalidPart")
            parts.append(part)
        sizes = {len(part) for part in parts[:-1]}
        if any(size < SMALLEST_PART for size in sizes):
            raise Refusal(400, "EntityTooSmall")
        if self.habits.needs_equal_parts and len(sizes) > 1:
            raise Refusal(400, "InvalidPart", "All non-trailing parts must have the same length")
        return parts

    def _complete(self, request):
        upload, headers = self._upload_of(request), request.headers
        has_condition = "If-Match" in headers or "If-None-Match" in headers
        if has_condition and self.habits.refuses_conditions_on_completion:
            raise self._not_implemented()
        parts = self._listed_parts(request, upload)
        data = b"".join(parts)
        if headers.get("x-amz-checksum-type", upload.checksum_type) != upload.checksum_type:
            raise Refusal(400, "BadDigest")
        stated = headers["x-amz-checksum-crc32"]
        if stated and (upload.checksum_type != "FULL_OBJECT" or stated != crc32(data)):
            raise Refusal(400, "BadDigest")
        self._check_conditions(request, "complete")
        if upload.is_overtaken and has_condition:
            raise Refusal(409, "ConditionalRequestConflict")
        del self.uploads[request.query["uploadId"]]
        etag = f"{md5(b''.join(hashlib.md5(part).digest() for part in parts))}-{len(parts)}"
        if not upload.is_overtaken:  # Or else AWS reports success, and the later request prevails.
            self.put(request.key, data, upload.headers, etag)
        return 200, {}, xml("CompleteMultipartUploadResult", {"ETag": f'"{etag}"'})

    def _abort(self, request):
        self._upload_of(request)
        del self.uploads[request.query["uploadId"]]
        return 204, {}, b""

    def _list(self, request):
        query = request.query
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        fields = {"EncodingType": "url"} if query.get("encoding-type") == "url" else {}
        spell = (lambda name: quote_plus(name, "/")) if fields else str
        entries = {}
        for key, there in self.objects.items():
            if not key.startswith(prefix):
                continue
            if delimiter and delimiter in key[len(prefix) :]:
                name = key[: key.index(delimiter, len(prefix)) + 1]
                entries[name] = xml("CommonPrefixes", {"Prefix": spell(name)})
                continue
            about = {"Key": spell(key), "LastModified": iso_time(there.written)}
            about |= {"ETag": f'"{there.etag}"', "Size": len(there.data)}
            entries[key] = xml("Contents", about)
        after = bytes.fromhex(query.get("continuation-token", "")).decode()
        names = sorted(name for name in entries if name > after)
        page = names[: min(int(query.get("max-keys", 1000)), 1000)]
        fields["IsTruncated"] = str(page != names).lower()
        if page != names:
            fields["NextContinuationToken"] = page[-1].encode().hex()
        return 200, {}, xml("ListBucketResult", fields, *map(entries.get, page))

    def _list_uploads(self, request):
        uploads = [
            xml("Upload", {"Key": each.key, "UploadId": name, "Initiated": iso_time(each.started)})
            for name, each in self.uploads.items()
            if each.key.startswith(request.query.get("prefix", ""))
        ]
        return 200, {}, xml("ListMultipartUploadsResult", {"IsTruncated": "false"}, *uploads)
