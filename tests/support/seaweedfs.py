"""A private S3 server on loopback, with made-up keys. `make test-s3` installs it."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import s3fs

from support.servers import accepts, free_port, wait_for

WEED = os.environ.get("WEED", Path(__file__).parents[2] / "build/seaweedfs/bin/weed")
KEY, SECRET, BUCKET = "made-up-key-id", "made-up-secret-key", "models"


class S3Server:
    def __init__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="trialfleet-s3-")), free_port()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        """All that a worker needs, and what keeps its client from looking for other settings."""

    def __enter__(self):
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [f"-{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        flags = [f"{flag}={free_port()}" for flag in (*ports, "-s3.port.grpc")]
        flags += [f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("filer", "s3")]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        flags += ["-s3", f"-s3.port={self.port}", "-s3.config=s3.json", f"-dir={self.folder}"]
        flags += ["-master.volumeSizeLimitMB=1024", "-volume.max=32"]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen([WEED, "server", *flags], cwd=self.folder, stdout=log, stderr=log)
        try:
            wait_for(self._make_bucket, "SeaweedFS to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def _make_bucket(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        if not accepts(self.port):
            return False
        url, region = self.env["AWS_ENDPOINT_URL"], {"region_name": "us-east-1"}
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url, client_kwargs=region)
        with suppress(OSError):
            self.files.makedirs(BUCKET, exist_ok=True)
            self.files.pipe(f"{BUCKET}/ready", b"x" * 10_000)
            return True
        return False

    def contents(self, prefix):
        """Each object's bytes, by its path. SeaweedFS lists an emptied folder as an empty object."""
        self.files.invalidate_cache()
        paths = self.files.find(f"{BUCKET}/{prefix}")
        return {path: data for path in paths if (data := self.files.cat_file(path))}

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)
