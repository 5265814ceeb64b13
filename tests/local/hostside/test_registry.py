"""What the lab's registries do not have: token logins, and images for several architectures."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from infdeploy.hostside.downloads.registry import Registry
from infdeploy.hostside.shared.image_names import split_repository
from infdeploy.hostside.shared.wire import HostError
from tests.harness.project import free_port

STORED = {}


def stored(value):
    body = json.dumps(value).encode()
    digest = "sha256:" + hashlib.sha256(body).hexdigest()
    STORED[digest] = body
    return {"digest": digest, "size": len(body)}


def build(architecture):
    config = {"architecture": architecture, "config": {"Env": [f"FOR={architecture}"]}, "rootfs": {"diff_ids": ["d"]}}
    manifest = stored({"config": stored(config), "layers": [stored("layer")]})
    return {**manifest, "platform": {"os": "linux", "architecture": architecture}}


INDEX = stored({"manifests": [build("amd64"), build("arm64"), {**stored({}), "platform": {"os": "unknown"}}]})["digest"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        given, name = self.headers["Authorization"], self.path.rpartition("/")[2]
        if self.path.startswith("/token"):
            is_right = given == "Basic " + base64.b64encode(b"me:word").decode() and "acme%2Fengine%3Apull" in self.path
            status, body = (200, b'{"token": "granted"}') if is_right else (401, b"")
        else:
            status, body = (200, STORED[INDEX if name == "1" else name]) if given == "Bearer granted" else (401, b"")
        self.send_response(status)
        self.send_header("WWW-Authenticate", f'Bearer realm="http://{self.headers["Host"]}/token",service="s"')
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def repository():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/acme/engine"
        server.shutdown()


def test_the_pin_is_the_index_and_the_description_is_the_hosts_build(repository):
    registry = Registry(repository, {"username": "me", "password": "word"}, insecure=True)
    described = registry.describe("1", "arm64")
    assert (described["digest"], described["env"]) == (INDEX, ["FOR=arm64"])
    assert registry.describe("1", "s390x") == {
        "digest": INDEX,
        "architectures": ["amd64", "arm64"],
        "env": [],
        "build": None,
    }


def test_a_wrong_login_is_a_refusal_and_plain_http_needs_dockers_word(repository):
    with pytest.raises(HostError) as refused:
        Registry(repository, {"username": "me", "password": "other"}, insecure=True).describe("1", "amd64")
    with pytest.raises(HostError) as unreached:
        Registry(repository, {"username": "me", "password": "word"}).describe("1", "amd64")
    assert (refused.value.code, unreached.value.code) == ("unknown-image", "no-route")


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("haproxy", ("docker.io", "library/haproxy")),
        ("vllm/vllm-openai", ("docker.io", "vllm/vllm-openai")),
        ("ghcr.io/a/b", ("ghcr.io", "a/b")),
        ("registry:5000/a", ("registry:5000", "a")),
    ],
)
def test_names_split_as_docker_splits_them(name, parts):
    assert split_repository(name) == parts


def test_a_proxy_is_used_unless_the_registry_is_excepted(repository, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    login, dead = {"username": "me", "password": "word"}, {"http": f"http://127.0.0.1:{free_port()}"}
    with pytest.raises(HostError, match="refused"):
        Registry(repository, login, True, dead).describe("1", "amd64")
    assert Registry(repository, login, True, {**dead, "no": "127.0.0.1"}).describe("1", "amd64")["digest"] == INDEX
