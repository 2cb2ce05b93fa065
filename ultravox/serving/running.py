"""Loads the model and serves it until a signal, after which the requests that it has are finished."""

import ipaddress
import logging
import signal
import socket
from typing import Any

import uvicorn

from ultravox.runtime.hardware import tune_allocator
from ultravox.serving.routes import Service
from ultravox.serving.settings import ServerSettings
from ultravox.serving.sockets import url_of

log = logging.getLogger(__name__)


def http_server(app: Any) -> uvicorn.Server:
    # Longer than the 5 s for which OpenAI's client reuses a connection, which would otherwise be closed under it.
    return uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_keep_alive=75))


def serve(
    settings: ServerSettings, listener: socket.socket, api_key: str | None = None, with_page: bool = False
) -> None:
    service = Service(settings)
    server = http_server(service.app(api_key, with_page))
    tune_allocator()
    # uvicorn raises the signal again once it has stopped, which by default would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach this address may use the model. Set --api_key to limit that.")
    with service.engine:
        if with_page:
            log.info("Open %s in a browser. Ctrl-C ends the demo.", url_of(listener))
        else:
            log.info("Serving %s at %s/v1. %s", settings.model, url_of(listener), service.engine.batch.method)
        server.run([listener])
