"""A remote store stays whole, whatever happens to its writers and their lock."""

import pytest

from oocgbm_storage import Store, StoreError, StoreWriter
from oocgbm_storage.remote import lock
from oocgbm_storage.remote.lock import LockHeld, RemoteLock
from store_samples import Sample

SAMPLES = [Sample.random(100, [200] * 4, seed) for seed in range(3)]
FOREIGN = b'["a writer", 1, "another host", 0]\nanother machine\nx\ny'
LOCK = "store/oocgbm-writer.lock"


def begin(path, number):
    sample = SAMPLES[number]
    writer = StoreWriter(path, sample.features, 100, binning={"number": number}, overwrite=True)
    writer.write_bins(0, sample.numbers, sample.bins)
    return writer


def number_of(path):
    store = Store.open(path)
    assert store.verify() == []
    assert (store.read_feature_bins(0, range(4)) == SAMPLES[store.binning["number"]].bins).all()
    return store.binning["number"]


def is_manifest_put(request):
    return request.method == "PUT" and request.path.endswith("store/zarr.json")


@pytest.mark.parametrize("replaces", [False, True])
def test_a_writer_that_is_overtaken_at_its_last_request_changes_nothing(bucket, remote, replaces):
    path = remote("store")
    if replaces:
        begin(path, 0).commit()
    slow = begin(path, 1)

    def overtake(request):
        if is_manifest_put(request):
            bucket.proxy.reset()
            bucket.delete(LOCK)
            begin(path, 2).commit()

    bucket.proxy.fault = overtake
    with pytest.raises(StoreError, match="another writer changed"):
        slow.commit()
    assert number_of(path) == 2
    assert len({name.split("/")[1] for name in bucket.names()}) == 3


def test_a_writer_that_takes_over_spares_the_parts_of_one_that_can_still_commit(bucket, remote):
    path, late = remote("store"), []

    def take_over(request):
        if is_manifest_put(request):
            bucket.proxy.reset()
            bucket.delete(LOCK)
            late.append(begin(path, 2))

    bucket.proxy.fault = take_over
    begin(path, 1).commit()
    with pytest.raises(StoreError):
        late[0].commit()
    assert number_of(path) == 1


def test_without_conditional_writes_the_lock_keeps_a_writer_from_committing(bucket, remote):
    def refuse_conditions(request):
        names = {name.lower() for name in request.headers}
        return (501, "NotImplemented", "no") if names & {"if-match", "if-none-match"} else None

    bucket.proxy.fault = refuse_conditions
    begin(remote("store"), 0).commit()
    writer = begin(remote("store"), 1)
    bucket.put(LOCK, FOREIGN)
    with pytest.raises(StoreError, match="has taken over"):
        writer.commit()
    assert (number_of(remote("store")), bucket.get(LOCK)) == (0, FOREIGN)


def test_a_commit_whose_answer_is_lost_succeeds(bucket, remote):
    faults = ["drop the answer"]
    bucket.proxy.fault = lambda request: faults.pop() if faults and is_manifest_put(request) else None
    begin(remote("store"), 1).commit()
    assert (number_of(remote("store")), faults) == (1, [])


def test_a_manifest_never_lists_a_file_that_did_not_arrive(bucket, remote):
    def lose_tiles(request):
        for name in bucket.names() if "list-type" in request.query else ():
            if "/c/" in name:
                bucket.delete(name)

    bucket.proxy.fault = lose_tiles
    with pytest.raises(StoreError, match="c/0/0 was lost"):
        begin(remote("store"), 1).commit()
    assert bucket.names() == []


def test_a_lock_from_another_machine_is_taken_over_only_if_it_stands_still(bucket, remote, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    bucket.put(LOCK, FOREIGN)
    bucket.proxy.fault = lambda request: bucket.put(LOCK, FOREIGN + b"%d" % len(bucket.proxy.requests)) and None
    with pytest.raises(LockHeld, match="pid 1 on another host"):
        RemoteLock(remote(LOCK), "a test")
    bucket.proxy.reset()
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.1)
    RemoteLock(remote(LOCK), "a test").release()
    assert bucket.names() == []
