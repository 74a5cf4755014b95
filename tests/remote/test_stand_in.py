"""The stand-in for S3, as AWS's own client sees it. Tests that rely on it need it to be strict."""

import pytest
from botocore.exceptions import ClientError

import loopback
from s3_stand_in import BUCKET, CEPH, GCS, R2

AT = {"Bucket": BUCKET, "Key": "a b/é=+"}


@pytest.fixture
def client(s3):
    return loopback.client(s3.server.url)


def code_of(call, **arguments):
    with pytest.raises(ClientError) as raised:
        call(**AT, **arguments)
    return raised.value.response["Error"]["Code"]


def upload_parts(client, *parts):
    """Gives the arguments that complete the upload."""
    upload = {"UploadId": client.create_multipart_upload(**AT)["UploadId"]}
    listed = []
    for number, part in enumerate(parts, 1):
        etag = client.upload_part(**AT, **upload, PartNumber=number, Body=part)["ETag"]
        listed.append({"PartNumber": number, "ETag": etag})
    return {**upload, "MultipartUpload": {"Parts": listed}}


def test_as_aws(s3, client):
    etag = client.put_object(**AT, Body=b"first", IfNoneMatch="*")["ETag"]
    assert client.get_object(**AT, Range="bytes=1-2")["Body"].read() == b"ir"
    assert [item["Key"] for item in client.list_objects_v2(Bucket=BUCKET)["Contents"]] == [
        AT["Key"]
    ]
    assert code_of(client.put_object, IfNoneMatch="*") == "PreconditionFailed"
    assert code_of(client.delete_object, IfMatch='"other"') == "PreconditionFailed"
    complete = client.complete_multipart_upload
    assert code_of(complete, **upload_parts(client, b"too", b"small")) == "EntityTooSmall"

    overtaken = upload_parts(client, b"second")
    client.delete_object(**AT, IfMatch=etag)
    assert code_of(complete, **overtaken, IfNoneMatch="*") == "ConditionalRequestConflict"
    complete(**AT, **overtaken)
    assert s3.objects == {}

    s3.secrets[loopback.KEY] = "another"
    assert code_of(client.put_object) == "SignatureDoesNotMatch"


def test_as_the_other_services(s3, client):
    s3.habits = CEPH
    etag = client.put_object(**AT, Body=b"first")["ETag"]
    assert code_of(client.put_object, IfMatch=etag) == "PreconditionFailed"
    client.put_object(**AT, Body=b"second", IfMatch=etag.strip('"'))

    s3.habits = R2
    whole = {"ChecksumAlgorithm": "CRC32", "ChecksumType": "FULL_OBJECT"}
    assert code_of(client.create_multipart_upload, **whole) == "NotImplemented"

    s3.habits = GCS
    client.put_object(**AT, Body=b"third", IfNoneMatch="*")
    assert s3.objects[AT["Key"]].data == b"third"
    pending = upload_parts(client, b"fourth")
    assert code_of(client.complete_multipart_upload, **pending, IfNoneMatch="*") == "NotImplemented"
