"""`REPOSITORY:TYPE`, against a small hub on loopback. The hub's client reads its settings on import."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.checkpoint.test_hub import COMMIT, NAME, Hub

PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = ["README.md", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", *PARTS, "mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf"]

LOCATE = """
import sys
from mirada.checkpoint.formats.gguf.location import locate, projectors_beside
from mirada.core.errors import CheckpointError
from mirada.families.gguf import open_checkpoint
for name in sys.argv[1:]:
    try:
        path = locate(name, None, offline=False) or open_checkpoint(name)
        print(path.name, *(file.name for file in projectors_beside(path)))
    except CheckpointError as error:
        print(error)
"""


class GgufHub(Hub):
    """Each file holds its own name."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        file = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/").replace("%2F", "/")
        if path.startswith(f"/api/models/{NAME}/tree/"):
            self.reply(json.dumps([{"type": "file", "path": one, "size": len(one), "oid": oid(one)} for one in FILES]))
        elif path.startswith(f"/api/models/{NAME}"):
            self.reply(json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": one} for one in FILES]}))
        elif file in FILES:
            self.server.fetched.add(file)
            self.reply(file, ETag=oid(file), **{"X-Repo-Commit": COMMIT})
        else:
            self.reply("{}", 404, **{"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET


def oid(file):
    return hashlib.sha1(file.encode()).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), GgufHub) as server:
        server.fetched, server.fault = set(), None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_named_type_and_one_mmproj_are_downloaded_and_then_found_offline(hub, tmp_path):
    def locate(*names, **changes):
        kept = {
            k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()
        }
        own = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = [sys.executable, "-c", LOCATE, *names]
        return subprocess.run(command, env=kept | own | changes, capture_output=True, text=True, check=True).stdout

    found = "m-Q8_0-00001-of-00002.gguf mmproj-m-f16.gguf"
    assert locate(NAME, f"{NAME}:q8_0", f"{NAME}:Q2_K", "nobody/model:Q8_0").splitlines() == [
        f"{NAME} has GGUF files; name one as {NAME}:TYPE, of Q4_K_M, Q8_0, UD-Q4_K_XL",
        found,
        f"{NAME} has no Q2_K, only Q4_K_M, Q8_0, UD-Q4_K_XL",
        "model 'nobody/model' is not a folder here, and the hub does not know it (a private one needs HF_TOKEN)",
    ]
    assert hub.fetched == {*PARTS, "mmproj-m-f16.gguf"}
    assert locate(f"{NAME}:Q8_0", HF_HUB_OFFLINE="1").strip() == found
