from trialfleet.ledger.store import Ledger
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_workers.runtime import blobs


def test_payloads_that_overflow_the_cache_can_be_read_before_they_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "MEMORY_BYTES", 0)
    payloads = {str(number): b"%d" % number for number in range(20)}
    with Ledger(f"sqlite:///{tmp_path}/ledger.db") as ledger:
        uploader = BlobUploader(ledger, None, "scope")
        assert uploader.unrecorded(payloads) == payloads
        assert {name: uploader.read(name) for name in payloads} == payloads
