import os
import secrets

import pytest

from object_store import KEY, SECRET, Bucket, Proxy, running_server, serving
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote.credentials import StorageOptions


@pytest.fixture(scope="session")
def s3():
    """No default of botocore's may lead to another host, or to the credentials of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        with running_server() as endpoint, serving(Proxy(endpoint.removeprefix("http://"))) as proxy:
            import boto3

            patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            yield boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET), proxy
            proxy.is_closing.set()


@pytest.fixture
def bucket(s3, monkeypatch):
    client, proxy = s3
    monkeypatch.setattr("oocgbm_storage.retries._PAUSES", (0.001,) * 6)
    monkeypatch.setattr("oocgbm_storage.remote.connection._SECONDS_WITHOUT_RETRIES", 0)
    name = f"bucket-{secrets.token_hex(4)}"
    client.create_bucket(Bucket=name)
    proxy.reset()
    yield Bucket(client, name, proxy)
    proxy.reset()


@pytest.fixture
def remote(bucket, tmp_path):
    """Gives the location of a key."""
    return lambda key: to_location(bucket.url(key), StorageOptions(bucket.options), str(tmp_path / "scratch"))
