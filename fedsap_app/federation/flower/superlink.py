"""Flower's SuperLink, with one more route for the gateway, and without the lines that our own
polling and checks would fill its log with."""

import logging
from base64 import b64decode
from contextlib import suppress
from types import SimpleNamespace

from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.superlink import extensions
from flwr.superlink.cli.flower_superlink import flower_superlink
from flwr.superlink.dependencies.linkstate import get_linkstate
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedsap_app.federation.flower.environments import ADMIT, patch

ROUTINE = ("ListRuns", "ListNodes", "/list-runs", "/list-nodes", "Heartbeat interval 0.0", ADMIT)


def is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in ROUTINE)


def is_from_a_node(request: Request) -> bool:
    """Flower's own check, with the node that the key belongs to in place of the body's."""
    with suppress(KeyError, ValueError, HTTPException):
        key = b64decode(request.headers[FLEET_HTTP_PUBLIC_KEY_HEADER], validate=True)
        if (node := get_linkstate(request).get_node_id_by_public_key(key)) is not None:
            request.state.protobuf_request = SimpleNamespace(node_id=node)
            authenticate_node(request)
            return True
    return False


def with_admission(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope.get("path") == ADMIT:
            is_known = await run_in_threadpool(is_from_a_node, Request(scope))
            answer = Response(status_code=204 if is_known else 401)
        await answer(scope, receive, send)

    return serve


def add_admission() -> None:
    patch(extensions, "get_middleware", lambda _: lambda: (Middleware(with_admission),))


if __name__ == "__main__":
    for name in "flwr", "uvicorn.access":
        logging.getLogger(name).addFilter(is_news)
    add_admission()
    flower_superlink()
