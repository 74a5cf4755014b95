from tests.remote.conftest import bucket, minio  # noqa: F401
