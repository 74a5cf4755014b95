from tests.remote.conftest import bucket, minio, open_bucket  # noqa: F401
