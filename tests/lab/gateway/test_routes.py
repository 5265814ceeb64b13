"""What clients call through the real HAProxy, and what it answers by itself."""

import json
import sys

from tests.harness.gateways import PORT, release, status
from tests.harness.replicas import engine_pids

KEY = "a-key-for-the-lab"
BEARER = ("-H", f"Authorization: Bearer {KEY}")
APP = "https://app.example.com"
OWN_RULE = """{% extends "builtin/haproxy/haproxy.cfg.j2" %}
{% block first_rules %}
    http-request return status 200 content-type text/plain string mine if { path /about }
{% endblock %}
"""
ECHO_OVER_WEBSOCKET = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 20) as link:
    headers = "Host: lab\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\nSec-WebSocket-Version: 13\\r\\n"
    headers += "Sec-WebSocket-Key: c2l4dGVlbi1ieXRlLWtleQ==\\r\\n"
    link.sendall(f"GET /v1/realtime HTTP/1.1\\r\\n{headers}\\r\\n".encode())
    print(link.recv(999).split()[1].decode())
    link.sendall(b"hello\\n")
    print(link.recv(99).decode())
"""


def call(lab, host, path, *options):
    """Returns the status, the headers and the body."""
    curl = ["curl", "-si", "--max-time", "20", *options, f"http://{host.address}:{PORT}{path}"]
    head, _, body = lab.run(curl).stdout.partition("\n\n")
    first, *lines = head.splitlines()
    return int(first.split()[1]), {name.lower(): value for name, value in (one.split(": ", 1) for one in lines)}, body


def error_of(answer):
    code, headers, body = answer
    error = json.loads(body)["error"]
    assert (headers["content-type"], error["code"], bool(error["message"])) == ("application/json", code, True)
    return code, error["type"]


def test_routes_errors_and_browsers(project, lab, hosts):
    host, keys = hosts[0], {"api_key": {"command": ["echo", KEY]}}
    project.write("roles/haproxy/haproxy.cfg.j2", OWN_RULE)
    project.playbook(release(1, {"cors": ["https://App.example.com:443/"]}, **keys))
    project.run("up")

    def reaches_the_engine(path, *options):
        return "Python" in call(lab, host, path, *BEARER, *options)[1].get("server", "")

    posted = [
        "/tokenize",
        "/detokenize",
        "/rerank",
        "/v2/rerank",
        "/v1/classify",
        "/pooling",
        "/v1/responses/r_1/cancel",
    ]
    assert [path for path in posted if not reaches_the_engine(path, "-d", "{}")] == []
    assert [path for path in ("/v1/models/acme/chat", "/v1/responses/resp_1") if not reaches_the_engine(path)] == []
    assert {status(lab, host, path, "-d", "{}") for path in posted} == {401}
    administering = [
        "/v1/load_lora_adapter",
        "/v1/models/load",
        "/sleep",
        "/flush_cache",
        "/v1/responses/a/b",
        "/slots",
    ]
    assert [path for path in administering if reaches_the_engine(path, "-d", "{}")] == []
    assert call(lab, host, "/about")[2] == "mine"

    asking = ("-X", "OPTIONS", "-H", "Access-Control-Request-Method: POST")
    wanted = ("-H", "Access-Control-Request-Headers: authorization, x-stainless-os")
    code, headers, _ = call(lab, host, "/v1/chat/completions", *asking, *wanted, "-H", f"Origin: {APP}")
    assert (code, headers["access-control-allow-origin"]) == (204, APP)
    assert headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    for key in (BEARER, ()):
        assert call(lab, host, "/v1/models", *key, "-H", f"Origin: {APP}")[1]["access-control-allow-origin"] == APP
    other = ("-H", f"Origin: {APP}.example.org")
    assert error_of(call(lab, host, "/v1/chat/completions", *asking, *other)) == (403, "permission_error")
    assert "access-control-allow-origin" not in call(lab, host, "/v1/models", *BEARER, *other)[1]

    project.playbook(release(1, {"cors": "*"}, **keys))
    assert project.report("up").json["gateways"][0]["reasons"] == [f"cors {APP} → *"]
    assert call(lab, host, "/v1/chat/completions", *asking, *other)[1]["access-control-allow-origin"] == "*"
    project.playbook(release(1, **keys))
    project.run("up")
    project.run("plan", "--exit-code")
    assert error_of(call(lab, host, "/v1/chat/completions", *asking, *other)) == (401, "authentication_error")
    assert error_of(call(lab, host, "/nothing")) == (404, "not_found_error")
    host.run("systemctl", "stop", "infdeploy-chat-0")
    assert error_of(call(lab, host, "/v1/models", *BEARER)) == (503, "server_error")


def test_responses_are_found_again_and_a_crash_is_not_spread(project, lab, hosts):
    host = hosts[0]
    project.playbook(release(1, replicas=3))
    project.run("up")
    made = [json.loads(call(lab, host, "/v1/responses", "-d", "{}")[2])["id"] for _ in range(4)]
    for one in (*made, *reversed(made)):
        assert status(lab, host, f"/v1/responses/{one}") == 200
        assert status(lab, host, "/v1/responses", "-d", json.dumps({"previous_response_id": one})) == 200
    assert lab.run([sys.executable, "-c", ECHO_OVER_WEBSOCKET, host.address, PORT]).stdout.split() == ["101", "hello"]

    before = set(engine_pids(host))
    assert error_of(call(lab, host, "/v1/chat/completions", "-d", '{"crash": true}')) == (502, "server_error")
    assert len(before & set(engine_pids(host))) == 2
