"""The `ObjectStore` contract, on a folder and on S3."""

import io
import random

import pytest

from lakestream.api.errors import InvalidArgument, MissingObject, StoreUnavailable
from lakestream.objects import open_object_store
from tests.support.waiting import free_port


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    return f"file://{tmp_path}" if request.param == "folder" else request.getfixturevalue("s3").url


async def listed(store, folder):
    return sorted([item async for page in store.list(folder) for item in page])


async def test_objects_are_kept_under_their_prefix(root):
    store, neighbour = open_object_store(f"{root}/a/"), open_object_store(f"{root}/ab")
    await store.put("wal/1", b"0123456789")
    await store.put("wal/x/2", memoryview(b"ab"))
    await store.put("wallet", b"")
    await neighbour.put("wal/3", b"")
    assert await listed(store, "wal") == [("wal/1", 10), ("wal/x/2", 2)]
    assert (await store.get("wal/1"), await store.size("wal/1")) == (b"0123456789", 10)
    ranges = [await store.get_range("wal/1", position, 4) for position in (2, 8, 20)]
    assert ranges == [b"2345", b"89", b""]
    await store.delete(["wal/1", "wal/never"])
    assert await listed(store, "wal") == [("wal/x/2", 2)]
    for call in (store.get, store.size, lambda key: store.get_range(key, 0, 1)):
        with pytest.raises(MissingObject, match="wal/1"):
            await call("wal/1")


async def test_an_object_is_replaced_only_as_it_was_seen(root):
    store = open_object_store(root)
    assert [await store.replace("a", data, None) for data in (b"1", b"2")] == [True, False]
    seen = await store.get_versioned("a")
    assert [await store.replace("a", data, seen) for data in (b"3", b"4")] == [True, False]
    assert (seen.data, await store.get("a")) == (b"1", b"3")


async def test_a_file_of_several_parts_arrives_whole(root):
    store, data = open_object_store(root), random.Random(1).randbytes(17 << 20)
    await store.put_file("big", io.BytesIO(data))
    assert await store.get("big") == data


@pytest.mark.parametrize("key", ["../outside", "/etc/passwd", "a//b", "a/./b", "a\\..\\b", ""])
async def test_a_key_cannot_leave_the_prefix(root, key):
    with pytest.raises(InvalidArgument):
        await open_object_store(f"{root}/a").put(key, b"")


async def test_a_wrong_bucket_key_or_endpoint_is_named_and_is_no_missing_object(s3, monkeypatch):
    async def failure(url, **variables):
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable) as raised:
            for name, value in variables.items():
                patch.setenv(name, value)
            await open_object_store(url).get("cluster.json")
        return str(raised.value)

    assert "NoSuchBucket" in await failure("s3://no-such-bucket/demo")
    wrong_key = await failure(s3.url, AWS_SECRET_ACCESS_KEY="marker-secret")
    assert "SignatureDoesNotMatch" in wrong_key and "marker-secret" not in wrong_key
    dead = f"http://127.0.0.1:{free_port()}"
    assert dead in await failure(s3.url, AWS_ENDPOINT_URL=dead)


async def test_keys_come_from_the_aws_credential_chain(s3, monkeypatch, tmp_path):
    profile = f"aws_access_key_id={s3.access_key}\naws_secret_access_key={s3.secret_key}"
    (tmp_path / "credentials").write_text(f"[default]\n{profile}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InvalidArgument, match="no AWS credentials"):
        open_object_store(s3.url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    await open_object_store(s3.url).put("a", b"1")
    assert s3.list() == ["a"]


@pytest.mark.parametrize(
    "url", ["/data", "http://bucket", "s3://", "s3://key:secret@bucket", "s3://a b"]
)
def test_a_url_that_is_no_store_is_refused_without_being_repeated(url):
    with pytest.raises(InvalidArgument, match="storage URL") as raised:
        open_object_store(url)
    assert "secret" not in str(raised.value)


async def test_variables_that_end_in_a_newline_work_like_clean_ones(s3, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value if "METADATA" in name else f"{value}\r\n")
    await open_object_store(s3.url).put("a", b"1")
    assert s3.list() == ["a"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9000/a b"),
        ("AWS_REGION", "us east"),
        ("AWS_SESSION_TOKEN", "secret\nsecret"),
        ("AWS_CA_BUNDLE", "/no/such/file"),
    ],
)
def test_a_variable_that_cannot_work_is_named(s3, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidArgument, match=name) as raised:
        open_object_store(s3.url)
    assert "secret" not in str(raised.value)
