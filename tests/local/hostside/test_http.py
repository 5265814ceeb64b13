import contextlib
import socket
import threading
import time

import pytest

from infdeploy.hostside.system import http


def exchange(answer, closes=True):
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = threading.Event()

        def serve():
            with server.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(answer)
                closes or done.wait(30)

        threading.Thread(target=serve, daemon=True).start()
        try:
            return http.exchange(server.getsockname(), "/", 30 if closes or answer else 0.1)
        finally:
            done.set()


@pytest.mark.parametrize(
    ("answer", "closes"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello", False),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", False),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200\nserver: old\n\nhello", True),
    ],
)
def test_each_way_to_end_a_body(answer, closes):
    assert exchange(answer, closes) == (200, "hello")


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 OK\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n",
    ],
)
def test_what_is_no_whole_answer_is_an_error(answer):
    with pytest.raises(ConnectionError):
        exchange(answer)


def test_silence_times_out_and_text_cannot_add_a_header():
    with pytest.raises(TimeoutError):
        exchange(b"", closes=False)
    with pytest.raises(ConnectionError, match="cannot carry"):
        http.exchange(("127.0.0.1", 9), "/", 1, headers={"Authorization": "a\r\nX: b"})


@pytest.mark.parametrize("answer", [b"SSH-2.0-OpenSSH\r\n", b"\x00\x00\x06\x04\x00\x00\x00\x00\x00", b"\r\n"])
def test_another_protocol_is_told_from_a_broken_answer(answer):
    with pytest.raises(http.NotHttp):
        exchange(answer)
    for broken in (b"", b"HTTP/1.1 OK\r\n\r\n"):
        with pytest.raises(ConnectionError) as caught:
            exchange(broken)
        assert not isinstance(caught.value, http.NotHttp)


def test_an_answer_has_a_limit_on_its_size(monkeypatch):
    monkeypatch.setattr(http, "_LARGEST_REPLY", 4)
    with pytest.raises(TimeoutError, match="does not end"):
        exchange(b"HTTP/1.1 200 OK\r\n\r\nhello")


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nServer: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_an_answer_that_trickles_meets_the_deadline_of_the_whole_request(start):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection, contextlib.suppress(OSError):
                connection.recv(65536)
                connection.sendall(start)
                for _ in range(1000):
                    connection.sendall(b"x")
                    time.sleep(0.01)

        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(TimeoutError):
            http.exchange(server.getsockname(), "/", 0.2)
