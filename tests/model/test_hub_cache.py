"""The detector's files in a Hugging Face cache, through the hub's real client and a mock hub on the loopback."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants

from aggnn.config import VisionSettings
from aggnn.errors import InputError
from aggnn.model.vision.owl_files import OwlFiles

REPOSITORY = "example/owl"
MAIN_REVISION, OTHER_REVISION = "a" * 40, "b" * 40
CLASS_NAMES = ["cat", "flag"]


class HubHandler(BaseHTTPRequestHandler):
    """Serves the files of server.directory at /REPOSITORY/resolve/REVISION/FILENAME."""

    def do_GET(self):
        self.server.request_paths.append(self.path)
        revision, _, filename = self.path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")
        path = self.server.directory / filename
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", MAIN_REVISION if revision == "main" else revision)
        self.send_header("Content-Length", str(len(content)))
        if content:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(owl_directory, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.request_paths = owl_directory, []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        overrides = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


@pytest.fixture
def disconnect(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def expected_queries(owl_directory):
    return OwlFiles(VisionSettings(detector=str(owl_directory))).encode_queries(CLASS_NAMES)


@pytest.fixture
def transformers_cache(hub, tmp_path):
    transformers.OwlViTForObjectDetection.from_pretrained(REPOSITORY, cache_dir=tmp_path)
    assert {path.name for path in tmp_path.glob("*/snapshots/*/*")} == {"config.json", "model.safetensors"}


def load_detector(revision=""):
    return OwlFiles(VisionSettings(detector=REPOSITORY, revision=revision))


@pytest.mark.parametrize("revision", ["", MAIN_REVISION], ids=["unpinned", "pinned"])
def test_tokenizer_is_downloaded_once_into_a_transformers_cache(transformers_cache, hub, expected_queries, revision):
    assert torch.equal(load_detector(revision).encode_queries(CLASS_NAMES), expected_queries)
    hub.request_paths.clear()
    assert torch.equal(load_detector(MAIN_REVISION).encode_queries(CLASS_NAMES), expected_queries)
    assert hub.request_paths == []


def test_offline_transformers_cache_fails_only_when_the_tokenizer_is_needed(transformers_cache, disconnect):
    disconnect()
    files = load_detector(MAIN_REVISION)
    assert files.load_tensors("box_head.")
    with pytest.raises(InputError, match=r"cannot download the detector .*tokenizer files.*connection"):
        files.encode_queries(CLASS_NAMES)


def test_offline_name_resolves_to_a_pinned_download(disconnect, expected_queries, caplog):
    expected = load_detector(OTHER_REVISION).pinned_settings
    disconnect()
    files = load_detector()
    assert files.pinned_settings == expected and f"cached revision {OTHER_REVISION}" in caplog.text
    assert torch.equal(files.encode_queries(CLASS_NAMES), expected_queries)


def test_offline_name_resolves_to_the_latest_complete_snapshot(disconnect):
    older, newer, incomplete = (load_detector(digit * 40).directory / "model.safetensors" for digit in "cbd")
    os.utime(older, (0, 0), follow_symlinks=False)
    incomplete.unlink()
    disconnect()
    assert load_detector().directory == newer.parent


def test_online_name_resolves_to_main_after_a_pinned_download():
    load_detector(OTHER_REVISION)
    assert load_detector().revision == MAIN_REVISION


def test_offline_pinned_revision_is_never_replaced(disconnect):
    load_detector(OTHER_REVISION)
    disconnect()
    with pytest.raises(InputError, match="cannot download the detector"):
        load_detector(MAIN_REVISION)
