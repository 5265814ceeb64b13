"""What the real HAProxy, as a front door, counts, and how it limits a key."""

import contextlib
import json
import socket
import time
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from infdeploy.hostside.shared.wire import HostError
from tests.harness import effort
from tests.harness.bare_door import MODELS, bearer, key
from tests.harness.lab.commands import wait_until
from tests.harness.project import free_port

CHAT, EMBED, SECRET = MODELS.values()
DECOY = json.dumps({"content": '"usage": {"prompt_tokens": 999}', "usage": None})
# Answers as the engines give them, with the input and output tokens in each.
ANSWERS = {
    "chat": (
        f'data: {DECOY}\n\ndata: {{"usage":{{"prompt_tokens":12,"total_tokens":19,"completion_tokens":7,'
        '"prompt_tokens_details":{"cached_tokens":8,"input_tokens":1}}}\n\ndata: [DONE]\n\n',
        [12, 7],
    ),
    "messages": (
        'data: {"message": {"usage" : {"input_tokens": 20, "output_tokens": 1}}}\n\n'
        'data: {"usage": {"output_tokens": 9}}',
        [20, 9],
    ),
    "embeddings": ('{"data":[],"usage":{"prompt_tokens":5,"total_tokens":5,"completion_tokens":0}}', [5, 0]),
    "rerank": ('{"usage":{"total_tokens":31},"results":[]}', [31, 0]),
}


@pytest.mark.parametrize("kind", ANSWERS)
def test_tokens_are_counted_wherever_an_answer_is_split_and_its_bytes_stay(door, kind):
    door.open()
    text, tokens = ANSWERS[kind]
    answer, replica = text.encode(), door.replica("chat")
    replica.seconds = 0.002
    splits = [[answer[:at], answer[at:]] for at in effort.some_of(range(len(answer)))]
    splits.append([bytes([byte]) for byte in answer])
    for replica.answer in splits:
        assert door.ask(bearer("team"), model=CHAT).body == answer
    assert door.usage() == {("team", CHAT): [len(splits), 0, *(count * len(splits) for count in tokens), 0]}


@pytest.mark.parametrize(
    ("last", "errors"),
    [(b"data: [DONE]", 0), (b'event: message_stop\ndata: {"type":"message_stop"}', 0), (b'data: "[DONE]"', 1)],
)
def test_a_client_that_hangs_up_after_the_last_event_has_had_no_error(door, last, errors):
    door.open()
    replica, answer = door.replica("chat"), b"data: {}\n\n" + last + b"\n\n"
    replica.answer, replica.seconds = [answer[:-5], answer[-5:], *[b": more\n\n"] * 9 * errors], 0.5
    with contextlib.closing(door.connect()) as client:
        client.request("POST", "/v1/completions", json.dumps({"model": CHAT}), bearer("team"))
        with client.getresponse() as reply:
            assert reply.read(len(answer)) == answer
    assert wait_until(door.usage, "the record", 10) == {("team", CHAT): [1, errors, 0, 0, 1]}


def test_errors_and_answers_with_no_counts_are_told_apart_and_kept_through_a_reload(door):
    port = free_port()
    door.open(metrics_port=port)
    door.ask(bearer("team"), model=CHAT, prompt="my prompt")
    door.configure(metrics_port=port, timeout="2h")
    door.ask(bearer("all"), model=SECRET)
    for status in (400, 500, "cut"):
        door.ask(bearer("team"), model=CHAT, status=status)
    door.ask(bearer("team"), model="my prompt")
    door.ask(bearer("nobody"), model=CHAT)
    door.send("GET", "/v1/models", headers=bearer("team"))
    own_key = door.store.gateway(door.name)["own_key"]
    assert door.ask({"x-api-key": own_key}, model=CHAT).status == 200
    expected = {("team", CHAT): [4, 3, 0, 0, 2], ("team", ""): [1, 1, 0, 0, 0], ("all", SECRET): [1, 0, 0, 0, 1]}
    wait_until(lambda: len(door.usage()) == 3 and door.usage()["team", CHAT][0] == 4, "the records", 10)
    assert door.usage() == expected
    assert "my prompt" not in "".join(path.read_text() for path in Path(door.store.usage_folder(door.name)).iterdir())

    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as answer:
        families = {one.name: one for one in text_string_to_metric_families(answer.read().decode())}
    requests = {
        (one.labels["key"], one.labels["model"]): one.value for one in families["infdeploy_door_requests"].samples
    }
    assert requests == {("team", CHAT): 3, ("team", ""): 1, ("all", SECRET): 1}
    assert "haproxy_frontend_http_responses" in families


def test_old_records_are_folded_and_dropped_and_a_newer_format_is_refused(door):
    door.open()
    folder, hour = Path(door.store.usage_folder(door.name)), int(time.time()) // 3600
    for age in (0, 5, 400 * 24 + 5):
        line = f"1\t{min((hour - age) * 3600 + 9, int(time.time()))}\tteam\ta%09b\t1\t0\t10\t2\t0\n"
        (folder / f"{hour - age}.journal").write_text(line * 3 + line[:-7])
    door.configure(timeout="2h")
    kept = {f"{hour}.journal", f"{hour - 5}.total"}
    wait_until(lambda: {path.name for path in folder.iterdir()} == kept, "the folding")
    assert (folder / f"{hour - 5}.total").read_text().count("\n") == 1
    assert door.usage() == {("team", "a\tb"): [6, 0, 60, 12, 0]}
    assert door.usage(2 * 3600) == {("team", "a\tb"): [3, 0, 30, 6, 0]}
    (folder / f"{hour}.journal").write_text("2\tsomething else\n")
    with pytest.raises(HostError, match="format 2"):
        door.usage()


def test_a_key_gets_its_requests_a_minute_and_refusals_use_up_none(door):
    door.open(keys={"team": key("team", requests_per_minute=5), "all": key("all")})
    door.ask(bearer("team"), model="other")
    answers = [door.ask(bearer("team"), model=CHAT) for _ in range(8)]
    assert [one.status for one in answers] == [200] * 5 + [429] * 3
    assert 0 < int(answers[-1].headers["retry-after"]) <= 60
    assert json.loads(answers[-1].body)["error"]["type"] == "rate_limit_error"
    assert door.ask(bearer("all"), model=CHAT).status == 200
    assert door.usage()["team", CHAT][:2] == [8, 3]


def test_a_place_among_a_keys_concurrent_requests_is_freed_however_a_request_ends(door):
    door.open(keys={"team": key("team", max_concurrent=1)})
    replica = door.replica("chat")

    def is_let_in():
        return door.ask(bearer("team"), model=EMBED).status == 200

    assert all(is_let_in() for _ in range(200))
    for status in (500, "cut", "silence"):
        door.ask(bearer("team"), model=CHAT, status=status)
        wait_until(is_let_in, f"the place after {status}", 10)
    for replica.answer, replica.seconds in ((200, 600), ([b"data: a\n\n"] * 6000, 0.1)):
        replica.requests.clear()
        with contextlib.closing(door.connect()) as client:
            client.request("POST", "/v1/completions", json.dumps({"model": CHAT}), bearer("team"))
            wait_until(lambda: replica.requests, "the request")
            refused = door.ask(bearer("team"), model=EMBED)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        wait_until(is_let_in, "the place of a client that hung up", 10)


def test_an_upgraded_connection_keeps_its_place_while_it_is_open(door):
    door.open(keys={"team": key("team", max_concurrent=2)})
    head = b"GET /v1/realtime?model=e5 HTTP/1.1\r\nHost: a\r\nx-api-key: team-k3y\r\n"
    with contextlib.ExitStack() as sockets:
        for _ in range(2):
            assert door.ask(bearer("team"), model=CHAT).status == 200
            client = sockets.enter_context(socket.create_connection(("127.0.0.1", door.port), 30))
            client.sendall(head + b"Connection: Upgrade\r\nUpgrade: echo\r\n\r\n")
            assert client.recv(999).startswith(b"HTTP/1.1 101")
            client.sendall(b"hello\n")
            assert client.recv(999) == b"hello\n"
        assert door.ask(bearer("team"), model=CHAT).status == 429
    wait_until(lambda: door.ask(bearer("team"), model=CHAT).status == 200, "the places", 10)
    assert door.usage()["team", EMBED] == [2, 0, 0, 0, 2]


def test_a_key_is_revoked_and_another_added_while_a_stream_goes_on(door):
    door.open()
    replica = door.replica("chat")
    replica.answer, replica.seconds = [b"data: a\n\n"] * 30 + [ANSWERS["chat"][0].encode()], 0.1
    with contextlib.closing(door.connect()) as client:
        client.request("POST", "/v1/completions", json.dumps({"model": CHAT}), bearer("all"))
        stream = client.getresponse()
        door.configure(keys={"all": key("all"), "new": key("new")})
        assert [door.ask(bearer(name), model=EMBED).status for name in ("team", "new")] == [401, 200]
        assert stream.read().endswith(b"[DONE]\n\n")
    assert door.usage()["all", CHAT] == [1, 0, 12, 7, 0]
