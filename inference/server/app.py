"""The HTTP routes, and the admission of requests to the queue."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ..engine import Engine
from .access import Settings, check_site, has_key
from .bodies import Body, ChatBody, CompletionBody
from .errors import Refusal
from .replies import ChatReply, CompletionReply, Reply
from .worker import Ticket, Worker

LARGE_BODY = 2**16  # Bodies of more bytes are tokenised one at a time, which bounds the memory and spares the threads.


class Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self._worker = Worker(engine)
        self._large_bodies = asyncio.Lock()
        self._watchers: set[asyncio.Task] = set()  # the event loop itself keeps no task alive
        self._started = int(time.time())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/completions", partial(self._generate, CompletionBody, CompletionReply), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._generate, ChatBody, ChatReply), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
        ]
        handlers: Any = dict.fromkeys((Refusal, HTTPException, ClientDisconnect, Exception), _refuse)
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        self._worker.start()
        yield
        self._worker.stop()

    async def _health(self, request: Request) -> Response:
        check_site(request.headers, self._settings)
        if not has_key(request.headers, self._settings):
            return JSONResponse({"status": "ok"})
        scheduler = self._engine.scheduler
        sequences = sum(ticket.unfinished for ticket in self._worker.tickets)
        taken = len(scheduler.prefilling) + len(scheduler.running)
        return JSONResponse({"status": "ok", "sequences": sequences, "slots_taken": taken, "slots": scheduler.rows})

    async def _models(self, request: Request) -> Response:
        self._check_access(request)
        self._check_name(name := request.path_params.get("name"))
        model = {"id": self._settings.names[0], "object": "model", "created": self._started, "owned_by": "tnl"}
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    async def _generate(self, body_class: type[Body], reply_class: type[Reply], request: Request) -> Response:
        self._check_access(request)
        client = request.client.host if request.client else ""
        raw = await self._limited_body(request)
        async with self._large_bodies if len(raw) > LARGE_BODY else nullcontext():
            body = body_class.read(raw)
            self._check_name(body.model)
            self._check_room(client, body.sequences())  # A full queue is refused before the work of tokenising, too.
            jobs = await run_in_threadpool(body.jobs, self._engine, self._settings.share_cache)
        self._check_room(client, len(jobs))
        ticket = Ticket(jobs, client)
        self._worker.submit(ticket, streams=body.stream)
        watcher = asyncio.create_task(self._cancel_when_gone(request, ticket))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        reply = reply_class(body, jobs, self._settings.names[0], self._engine.vocabulary)
        if body.stream:
            events = _events(reply, ticket, body)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        ends = [end async for end in ticket.progress()]
        return await run_in_threadpool(lambda: JSONResponse(reply.whole(ends)))

    async def _cancel_when_gone(self, request: Request, ticket: Ticket) -> None:
        """Cancels a request's jobs when its client disconnects. Uvicorn also reports that after a complete response."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(ticket)

    async def _limited_body(self, request: Request) -> bytes:
        limit = self._settings.body_bytes
        too_large = Refusal(413, f"A body may have {limit:,} bytes. Send less, or raise the server's max_body_mib.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return bytes(body)

    def _check_access(self, request: Request) -> None:
        check_site(request.headers, self._settings)
        if not has_key(request.headers, self._settings):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer`."
            raise Refusal(401, message, "invalid_api_key")

    def _check_name(self, name: str | None) -> None:
        if name is not None and name not in self._settings.names:
            message = f"There is no model {name[:100]!r} here. Ask for {self._settings.names[0]!r}."
            raise Refusal(404, message, "model_not_found", param="model")

    def _check_room(self, client: str, wanted: int) -> None:
        """Refuses a request if the queue is full, unless it or its client's address stays within an equal share."""
        most, tickets = self._settings.sequences, self._worker.tickets
        if wanted > most:
            raise Refusal(400, f"A request may ask for {most:,} sequences, not {wanted:,}. Split it.")
        if wanted + sum(ticket.unfinished for ticket in tickets) <= most or wanted * (len(tickets) + 1) <= most:
            return
        own = sum(ticket.unfinished for ticket in tickets if ticket.client == client)
        if (own + wanted) * len({client, *(ticket.client for ticket in tickets)}) > most:
            raise Refusal(429, f"The queue is full, at {most:,} sequences. Try again shortly.", "rate_limit_exceeded")


async def _events(reply: Reply, ticket: Ticket, body: Body) -> AsyncIterator[str]:
    try:
        async for progress in ticket.progress():
            # An echoed prompt can take seconds to write, during which the event loop must serve other requests.
            yield _event(await run_in_threadpool(reply.chunk, progress) if body.echo else reply.chunk(progress))
        if body.stream_options.include_usage:
            yield _event(reply.usage_chunk())
    except Refusal as refusal:  # the status has been sent
        yield _event(refusal.as_json())
    yield "data: [DONE]\n\n"


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}. POST to /v1/completions or /v1/chat/completions.")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "The body broke off.")
    if not isinstance(error, Refusal):
        error = Refusal(500, "The server failed, and its log says why.")
    return JSONResponse(error.as_json(), error.status, headers={"Retry-After": "1"} if error.status == 429 else None)
