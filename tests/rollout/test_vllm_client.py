"""The HTTP client, against a socket on loopback whose every byte the test controls."""

import json
import logging
import socket
from contextlib import contextmanager

import pytest

from abreast import threads
from abreast.rollout.vllm_client import ServerError, VLLMClient

OK = b"HTTP/1.0 200 OK\r\n\r\n"


@contextmanager
def open_request(send, timeout=20):
    """Run `send(client)` on a thread. Yields the client, its future, the server's socket and the request's head."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        client = VLLMClient(f"http://127.0.0.1:{listener.getsockname()[1]}/base/", timeout)
        future = threads.Pool(1).submit(lambda: send(client))
        with listener.accept()[0] as connection:
            connection.settimeout(20)
            request = b""
            while not request.endswith(b"\r\n\r\n{}"):
                request += (data := connection.recv(4096))
                assert data
            yield client, future, connection, request.decode()


def call(client):
    return client.call("/path", {})


def stream(client):
    return list(client.stream("/path", {}))


def exchange(send, response):
    with open_request(send) as (_, future, connection, request):
        connection.sendall(response)
    return request, future.result(20)


def test_a_request_has_the_api_key_uses_no_proxy_and_logs_nothing(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("VLLM_API_KEY", "abc")
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        request, reply = exchange(call, OK + b"[1]")
    assert request.startswith("POST /base/path HTTP/1.1")
    assert "Authorization: Bearer abc" in request
    assert (reply, caplog.text) == ([1], "")


def test_events_may_be_long_and_hold_unicode_line_separators():
    events = [{"text": "a\u2028b\x85c"}, {"text": "é" * 100_000}]
    body = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events) + "data: [DONE]\n\n"
    assert exchange(stream, OK + body.encode())[1] == events


@pytest.mark.parametrize("sent", [b"", OK + b"data: 1\n\n"])
def test_hanging_up_ends_a_request_on_both_sides(sent):
    with open_request(stream) as (client, future, connection, _):
        connection.sendall(sent)
        client.hang_up()
        assert connection.recv(1) == b""
        assert isinstance(future.exception(20), ServerError)


@pytest.mark.slow
def test_only_a_call_has_a_read_timeout():
    with open_request(call, timeout=0.3) as (_, future, _, _):
        assert "was silent for 0.3 s after a request for /path" in str(future.exception(20))
    with open_request(stream, timeout=0.3) as (_, future, _, _), pytest.raises(TimeoutError):
        future.exception(1)


@pytest.mark.parametrize(
    ("send", "response", "message"),
    [
        (call, b"", "is gone: /path ended in"),
        (call, b"not HTTP\r\n\r\n", "is gone: /path ended in"),
        (call, OK + b"<html>", "did not answer /path with JSON"),
        (call, b'HTTP/1.0 400 Bad\r\n\r\n{"error": {"message": "too long"}}', "with status 400: 'too long'"),
        (stream, OK + b"data: 1\n\n", "the reply broke off"),
    ],
)
def test_a_bad_response_is_a_server_error(send, response, message):
    with pytest.raises(ServerError, match=message):
        exchange(send, response)
