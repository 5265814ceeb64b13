"""A server whose speed is known however busy the machine is: each token is due at a fixed time after the request."""

import contextlib
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Metronome(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tok_s, wait=0.0, slots=4, per_event=1, counts=True, cold=0.0, most=None, key=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tok_s, self.wait, self.per_event, self.counts, self.cold = tok_s, wait, per_event, counts, cold
        self.slots, self.admitted = threading.Semaphore(slots), threading.Semaphore(most or 1000)
        self.key, self.prompts = key, []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)


@contextlib.contextmanager
def metronome(*arguments, **settings):
    with Metronome(*arguments, **settings) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        known = {"/v1/models": {"data": [{"id": "tick", "root": "acme/tick"}]}, "/version": {"version": "0.35.0"}}
        self.begin(200 if self.path in known else 404, json.dumps(known.get(self.path)))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.begin(401, f"wrong: {self.headers['Authorization']}")
        if not server.admitted.acquire(blocking=False):
            return self.begin(429, "too many")
        server.prompts.append(prompt := body["messages"][0]["content"])
        with server.slots:
            first = time.monotonic() + server.wait + server.cold * (len(server.prompts) <= 4)
            self.begin(200, "")
            for sent in range(0, body["max_tokens"], server.per_event):
                time.sleep(max(first + sent / server.tok_s - time.monotonic(), 0))
                self.send({"choices": [{"delta": {"content": " la" * server.per_event}}]})
        server.admitted.release()
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": body["max_tokens"]}
        return self.send({"choices": [{"finish_reason": "length"}], "usage": usage if server.counts else None})

    def begin(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def send(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
