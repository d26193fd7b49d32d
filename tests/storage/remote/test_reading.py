import numpy as np
import pytest


def test_a_file_that_grew_since_it_was_listed_is_not_cut_short(bucket, remote):
    bucket.put("folder/file", b"12345")
    (listed,) = remote("folder").iterdir()
    bucket.put("folder/file", b"1234567")
    with pytest.raises(OSError, match="changed while it was being read"):
        listed.open().read()


def test_a_large_file_is_read_in_few_requests_and_prefetched_ranges_in_none(bucket, remote):
    bucket.put("file", content := np.random.default_rng(0).bytes(11 << 20))
    with remote("file").open() as file:
        assert b"".join(iter(lambda: file.read(50_000), b"")) == content
        assert (len(bucket.fetched()) < 12, file.tell()) == (True, len(content))
        file.prefetch([(100, 5000), (6000, 9000), (5 << 20, 6 << 20)])
        bucket.proxy.reset()
        for start in (8000, 100, 5 << 20):
            file.seek(start)
            assert file.read(1000) == content[start : start + 1000]
    assert not bucket.fetched()
