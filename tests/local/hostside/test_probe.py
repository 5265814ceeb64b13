"""What a probe makes of each engine's answers, against a server on loopback that says what it is told to."""

import email
import io
import json
import socket
import threading
import wave
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from infdeploy.hostside.probing.server import Server
from infdeploy.hostside.shared.wire import HostError
from infdeploy.project.model.service import Probe


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, sent))
        self.server.content_type = self.headers["Content-Type"]
        answer = self.server.answer(json.loads(sent)) if callable(self.server.answer) else self.server.answer
        body = json.dumps(answer).encode()
        self.send_response(400 if "error" in answer else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def engine():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def probing(engine, answer, **fields):
    engine.answer = answer
    probe = Probe(model="m", model_is_certain=True, busy_gauges=(), drain_timeout=1, checks=(), **fields)
    return Server({"bind": "127.0.0.1", "port": engine.server_port}, probe.to_json(), None)


@pytest.mark.parametrize("answer", [[{"index": 0, "score": 0.5}], {"results": [{"index": 0, "relevance_score": 0.5}]}])
def test_a_rerank_answer_is_a_list_or_an_object(engine, answer):
    probing(engine, answer, task="rerank").warm_up("m")
    assert [path for path, _ in engine.requests] == ["/v1/rerank"]


@pytest.mark.parametrize("answer", [[], {"results": []}])
def test_a_rerank_answer_that_ranks_nothing_fails(engine, answer):
    with pytest.raises(HostError, match="with nothing in it"):
        probing(engine, answer, task="rerank").warm_up("m")


def test_a_speech_model_is_sent_a_recording(engine):
    probing(engine, {"text": ""}, task="transcription").warm_up("m")
    [(path, sent)] = engine.requests
    form = email.message_from_bytes(f"Content-Type: {engine.content_type}\r\n\r\n".encode() + sent)
    parts = {part.get_param("name", header="Content-Disposition"): part for part in form.get_payload()}
    assert (path, parts["model"].get_payload()) == ("/v1/audio/transcriptions", "m")
    with wave.open(io.BytesIO(parts["file"].get_payload(decode=True))) as recording:
        assert len(recording.readframes(99999)) == 2 * recording.getframerate()
    with pytest.raises(HostError, match="with nothing in it"):
        probing(engine, {}, task="transcription").warm_up("m")


CAPITAL = {"prompt": "The capital?", "expect": "Paris"}


def said(content, finish="stop", **fields):
    return {"choices": [{"message": {"content": content, **fields}, "finish_reason": finish}]}


def limits(engine):
    return [json.loads(sent)["max_tokens"] for _, sent in engine.requests]


@pytest.mark.parametrize(
    "reply",
    [
        said(None, reasoning_content="Could it be Paris? No."),
        said("", reasoning="Could it be Paris? No."),
        said("Lyon", reasoning="Could it be Paris? No."),
        said("<think>Could it be Paris? No.</think>Lyon"),
        said("<think>Could it be Paris? No."),
        said("Could it be Paris? No.</think>Lyon"),
        said("[THINK]Could it be Paris? No.[/THINK]Lyon"),
        said("<|channel|>analysis<|message|>Paris?<|end|><|channel|>final<|message|>Lyon"),
        {"choices": [{"text": "<think>Paris?</think>Lyon", "finish_reason": "stop"}]},
    ],
)
def test_a_word_in_the_thinking_passes_no_check(engine, reply):
    with pytest.raises(HostError) as failure:
        probing(engine, reply).check("m", CAPITAL)
    assert failure.value.code == "check-failed" and "cut short" not in failure.value.message


@pytest.mark.parametrize(
    "reply", [said("<think>Lyon?</think>\n\nParis"), said("Lyon?</think>Paris"), said("\nParis", reasoning="Lyon?")]
)
def test_the_answer_is_what_follows_the_thinking(engine, reply):
    assert probing(engine, reply).check("m", {**CAPITAL, "expect": "^Paris$"}) == "Paris"
    assert limits(engine) == [256]


def thinker(context, thought):
    """Thinks for 600 tokens, and rejects a limit beyond its context as the engines do."""

    def answer(request):
        room = request["max_tokens"] or context
        if room > context:
            return {"error": "max_tokens is too large"}
        return said(f"{thought}</think>Paris") if room > 600 else said(thought, "length")

    return answer


@pytest.mark.parametrize("thought", ["<think>Hm.", "Opened by the template. Paris?"])
@pytest.mark.parametrize(("context", "asked"), [(32768, [256, 4096]), (1024, [256, 4096, None])])
def test_a_long_thought_gets_room(engine, thought, context, asked):
    assert probing(engine, thinker(context, thought)).check("m", CAPITAL) == "Paris"
    assert limits(engine) == asked


def test_a_check_sets_its_own_room_and_says_when_that_ran_out(engine):
    server = probing(engine, thinker(1024, "<think>Paris?"))
    assert server.check("m", {**CAPITAL, "max_tokens": 700}) == "Paris"
    with pytest.raises(HostError, match="thought and gave no answer; it was cut short") as short:
        server.check("m", {"prompt": "?", "expect": ".*", "max_tokens": 50})
    with pytest.raises(HostError, match="too large") as long:
        server.check("m", {**CAPITAL, "max_tokens": 5000})
    assert "`max_tokens`" in short.value.fix and "`max_tokens`" in long.value.fix
    assert limits(engine) == [700, 50, 5000]


def test_a_base_model_that_never_stops_is_not_asked_again(engine):
    reply = {"choices": [{"text": " Paris. And so on", "finish_reason": "length"}]}
    probing(engine, reply, task="completion").check("m", CAPITAL)
    assert limits(engine) == [256]


def test_a_server_that_speaks_another_protocol_is_named():
    def greet_as_http2():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(9999)
                connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet_as_http2, daemon=True).start()
        server = Server({"bind": "127.0.0.1", "port": listener.getsockname()[1]}, {"health_endpoint": "/health"}, None)
        with pytest.raises(HostError, match="is not HTTP"):
            server.require_protocol()


def test_plain_http_where_https_is_expected_is_named(engine):
    with pytest.raises(HostError, match="only over plain HTTP"):
        probing(engine, {}, tls=True).require_protocol()
