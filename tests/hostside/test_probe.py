"""What a probe makes of each engine's answers, against a server on loopback that says what it is told to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from infdeploy.hostside.calls import HostError
from infdeploy.hostside.probe import Server
from infdeploy.project.model import Probe


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        body = json.dumps(self.server.answer).encode()
        self.send_response(200)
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
