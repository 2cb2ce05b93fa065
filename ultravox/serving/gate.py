"""What every call passes first: who may call, the queue's limit and the body's. It also notices who leaves."""

import asyncio
import threading
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ultravox.serving.access import Access
from ultravox.serving.refusals import Refusal

# An upload that stalls or trickles would keep its place, and hold up a shutdown. It gets this long between two of its
# parts, and in all this long and the time that its bytes take on a slow line.
_STALL_SECONDS, _SLOWEST_BYTES_A_SECOND = 30, 64_000


class Gate:
    """ASGI middleware. It gives each request `state.is_over`, which is set once no one awaits the reply."""

    def __init__(self, app: ASGIApp, access: Access, max_body_mb: float, places: int) -> None:
        self._app, self._access, self._max_body_mb, self._places = app, access, max_body_mb, places
        self._taken = 0

    def _check_size(self, size: int) -> None:
        if size > self._max_body_mb * 2**20:
            message = f"The request is larger than {self._max_body_mb:g} MiB, the server's max_body_mb."
            raise Refusal(message, "request_too_large", status=413)

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        body, loop = bytearray(), asyncio.get_running_loop()
        began = loop.time()
        try:
            async with asyncio.timeout(_STALL_SECONDS) as stall:
                async for piece in Request(scope, receive).stream():
                    body += piece
                    self._check_size(len(body))
                    stall.reschedule(min(loop.time(), began + len(body) / _SLOWEST_BYTES_A_SECOND) + _STALL_SECONDS)
        except TimeoutError as error:
            raise Refusal("The request came too slowly, or stopped coming.", status=408) from error
        return bytes(body)

    async def _answer_until_left(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Any] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": await self._body(scope, receive)})
        is_over = scope.setdefault("state", {})["is_over"] = threading.Event()
        # Once the body is read, all that is left to receive is that the connection has closed.
        answering, leaving = asyncio.ensure_future(self._app(scope, unread.get, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            is_over.set()
            answering.cancel()
            leaving.cancel()

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._access.check(headers)
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        self._check_size(int(headers.get("content-length", 0)))
        if self._taken >= self._places:
            message = f"The server has {self._places} requests, its max_running and max_waiting. Try again soon."
            raise Refusal(message, "queue_full", status=429)
        self._taken += 1
        try:
            await self._answer_until_left(scope, receive, send)
        finally:
            self._taken -= 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        try:
            await self._admit(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await Refusal.of(error).response(scope, receive, send)
