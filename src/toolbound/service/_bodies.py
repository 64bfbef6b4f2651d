"""Reads a request's body within the limits.

A large one arrives in a temporary file, and is in memory only in its turn. So slow uploads hold up no others.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import SpooledTemporaryFile

from fastapi import HTTPException, Request

from toolbound._core.values import Identity
from toolbound._runtime import SharedPlaces, log_dispatch
from toolbound._threads import Threads
from toolbound.service._chat_history import SEND_LESS, ChatTrimmer

MOST_BYTES, MOST_TEXT_BYTES, MOST_CHAT_BYTES = 32 * 2**20, 2**20, 512 * 2**20
SMALL_BYTES = 2**18
# How many large bodies may be arriving, and how many may be in memory: in all, and of one caller.
ARRIVING, IN_MEMORY = (64, 4), (4, 1)
PATIENCE_SECONDS = 60.0
_SLICE = 2**15
# The base64 of a picture or a PDF, in a block or in a part of a chat's message. Some encoders escape the slash.
_FILE = re.compile(rb'"(?:data"\s*:\s*"|url"\s*:\s*"data:(?:image|application)[^",]{0,200},)[\w+/=\\]{1000,}')


def _slices(data: bytes) -> Iterator[bytes]:
    return (data[at : at + _SLICE] for at in range(0, len(data), _SLICE))


class _Turns:
    def __init__(self, most: int, each: int) -> None:
        self._places, self._each = SharedPlaces(most), each
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, caller: Identity) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while self._places.held_by(caller)[1] >= self._each or not self._places.has_room(caller):
                    await self._freed.wait()
        except TimeoutError:
            raise HTTPException(429, "Too many large requests are under way.", {"Retry-After": "1"}) from None
        self._places.take(caller)
        try:
            yield
        finally:
            self._places.give_back(caller)
            self._freed.set()
            self._freed = asyncio.Event()


class Bodies:
    """`most` takes the place of all three limits."""

    def __init__(self, most: int | None) -> None:
        self._most, self._most_text = most or MOST_BYTES, most or MOST_TEXT_BYTES
        self._most_chat = most or MOST_CHAT_BYTES
        self._arriving, self._in_memory = _Turns(*ARRIVING), _Turns(*IN_MEMORY)
        self._threads = Threads()

    async def read(self, request: Request, caller: Identity, turn: AsyncExitStack, *, is_chat: bool) -> bytes:
        """The body, or of a chat's only what is read. Close `turn` when the body is no longer needed."""
        # No route reads the body of a GET.
        if request.method == "GET":
            return b""
        chunks, start = self._chunks(request, is_chat), bytearray()
        async for chunk in chunks:
            start += chunk
            if len(start) > SMALL_BYTES:
                break
        else:
            return bytes(start)
        try:
            async with self._arriving.take(caller):
                with SpooledTemporaryFile(SMALL_BYTES) as file:
                    trimmer = ChatTrimmer(file, self._most) if is_chat else None
                    for chunk in _slices(bytes(start)):
                        (trimmer or file).write(chunk)
                        await asyncio.sleep(0)
                    async for chunk in chunks:
                        (trimmer or file).write(chunk)
                        await asyncio.sleep(0)
                    await turn.enter_async_context(self._in_memory.take(caller))
                    file.seek(0)
                    body = await self._threads.run(lambda: trimmer.body(self._most_text)) if trimmer else file.read()
                    return self._checked(body)
        except OSError as error:
            log_dispatch("a large request could not be kept in a temporary file", None, error)
            raise HTTPException(503, "There is no room for a large request. The service's log says why.") from None

    async def _chunks(self, request: Request, is_chat: bool) -> AsyncIterator[bytes]:
        most = self._most_chat if is_chat else self._most
        too_large = f"The body is larger than {most:,} bytes.{SEND_LESS * is_chat}"
        length, arrived, stream = request.headers.get("content-length", ""), 0, request.stream()
        if length.isdecimal() and int(length) > most:
            raise HTTPException(413, too_large)
        while True:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise HTTPException(408, "The rest of the body did not arrive.") from None
            if chunk is None:
                return
            arrived += len(chunk)
            if arrived > most:
                raise HTTPException(413, too_large)
            for piece in _slices(chunk):
                yield piece

    def _checked(self, body: bytes) -> bytes:
        if len(body) > self._most:
            raise HTTPException(413, f"The message is larger than {self._most:,} bytes. Send fewer or smaller files.")
        # Parsed, other JSON can take 30 times its size, and text is searched and masked whenever it is shown.
        if len(body) - sum(file.end() - file.start() for file in _FILE.finditer(body)) > self._most_text:
            raise HTTPException(413, f"Besides pictures and PDFs, the message has over {self._most_text:,} bytes.")
        return body
