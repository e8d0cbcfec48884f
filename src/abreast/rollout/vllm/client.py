"""HTTP to the server. Whatever goes wrong becomes a `ServerError`."""

import http.client
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from abreast.errors import InputError


class ServerError(InputError):
    """The vLLM server is gone, slow, or not as the run needs it."""


class Client:
    """Any number of threads may use it. It goes through no proxy."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout, self._address = url.rstrip("/"), timeout, urlsplit(url)
        self._sockets: set[socket.socket] = set()

    def error(self, what: str) -> ServerError:
        return ServerError(f"The vLLM server at {self.url} {what}")

    def silence(self, doing: str) -> ServerError:
        return self.error(f"was silent for {self.timeout:g} s {doing}. If it is just slow, raise vllm_server_timeout.")

    def is_up(self) -> bool:
        try:
            self.call("/health")
        except ServerError:
            return False
        return True

    def wait_until_up(self, advance: Callable[[], None]) -> None:
        deadline = time.monotonic() + self.timeout
        while not self.is_up():
            if time.monotonic() > deadline:
                raise self.error(f"did not come up in {self.timeout:g} s. Start it, or raise vllm_server_timeout.")
            advance()
            time.sleep(min(0.5, self.timeout))

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A POST if there is a `body`."""
        with self._reply(path, body, self.timeout) as reply:
            return json.loads(reply.read() or b"null")

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The reply's events. A request may queue behind others, so the deadline is the caller's, who can `hang_up`."""
        with self._reply(path, body, None) as reply:
            for event in (line.removeprefix(b"data:").strip() for line in reply if line.startswith(b"data:")):
                if event == b"[DONE]":
                    return
                yield json.loads(event)
            raise ConnectionError("the reply broke off")

    def hang_up(self) -> None:
        """End all open requests, which makes the server drop them."""
        for open_socket in self._sockets.copy():
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _reply(self, path: str, body: dict[str, Any] | None, patience: float | None) -> Iterator[Any]:
        try:
            with self._connection(patience) as connection:
                method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, self._address.path.rstrip("/") + path, data, _headers())
                with connection.getresponse() as reply:
                    if reply.status != http.client.OK:
                        raise self._refusal(path, reply.status, reply.read())
                    yield reply
        except TimeoutError:
            raise self.silence(f"after a request for {path}") from None
        except (OSError, http.client.HTTPException) as error:
            raise self.error(f"is gone: {path} ended in {error!r}. Start it again, and resume the run.") from None
        except json.JSONDecodeError:
            raise self.error(f"did not answer {path} with JSON. Check the address.") from None

    @contextmanager
    def _connection(self, patience: float | None) -> Iterator[http.client.HTTPConnection]:
        kind = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
        with closing(kind(self._address.netloc, timeout=self.timeout)) as connection:
            connection.connect()
            own = connection.sock
            own.settimeout(patience)
            self._sockets.add(own)
            try:
                yield connection
            finally:
                self._sockets.discard(own)

    def _refusal(self, path: str, status: int, body: bytes) -> ServerError:
        if status == http.client.NOT_FOUND and not path.startswith("/v1/"):
            return self.error(f"has no {path}. Start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1.")
        said = body.decode(errors="replace")
        with suppress(ValueError, KeyError, TypeError):
            said = json.loads(said)["error"]["message"]
        return self.error(f"answered {path} with status {status}: {said!r:.400}.")


def _headers() -> dict[str, str]:
    secret = os.environ.get("VLLM_API_KEY")
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {secret}"} if secret else {})
