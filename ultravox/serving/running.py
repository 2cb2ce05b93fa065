"""Loads the model and serves it until a signal, after which the requests that it has are finished."""

import contextlib
import ipaddress
import logging
import secrets
import signal
import socket
import ssl
from typing import Any

import uvicorn

from ultravox.model.input_errors import InputError
from ultravox.runtime.hardware import tune_allocator
from ultravox.serving.routes import Service
from ultravox.serving.settings import DemoSettings, ServeSettings
from ultravox.serving.sockets import url_of

log = logging.getLogger(__name__)


def http_server(app: Any, **options: Any) -> uvicorn.Server:
    # Longer than the 5 s for which OpenAI's client reuses a connection, which would otherwise be closed under it.
    return uvicorn.Server(
        uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_keep_alive=75, **options)
    )


def key_for(settings: ServeSettings, address: str) -> str | None:
    """Other machines need a key, unless the user says otherwise."""
    is_local = ipaddress.ip_address(address).is_loopback
    if not (is_local or settings.tls_cert):
        log.warning("Other machines call over plain HTTP, which anyone on the way can read. --tls_cert serves HTTPS.")
    if settings.key is not None or settings.no_api_key or is_local:
        return settings.key
    log.info("Other machines can call, so they need this key: %s", key := secrets.token_urlsafe(24))
    return key


def tls_options(settings: ServeSettings) -> dict[str, Any]:
    if not settings.tls_cert:
        return {}
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise InputError(f"tls_cert and tls_key must be a certificate and its private key, in PEM: {error}") from error
    return {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}


def serve(
    settings: ServeSettings | DemoSettings, listener: socket.socket, wyoming: socket.socket | None = None
) -> None:
    is_api = isinstance(settings, ServeSettings)
    tls, service = tls_options(settings) if isinstance(settings, ServeSettings) else {}, Service(settings)
    key = key_for(settings, listener.getsockname()[0]) if isinstance(settings, ServeSettings) else None
    server, url = http_server(service.app(key, not is_api), **tls), url_of(listener).replace("http", "https", bool(tls))
    tune_allocator()
    # uvicorn raises the signal again once it has stopped, which by default would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    with service.engine, contextlib.ExitStack() as stack:
        if wyoming:
            from ultravox.serving.wyoming_server import WyomingServer  # its package is optional

            stack.enter_context(WyomingServer(service, settings).running(wyoming))
        if is_api:
            log.info("Serving %s at %s/v1. %s", settings.model, url, service.responder.scheduler.method)
        else:
            log.info("Open %s in a browser. Ctrl-C ends the demo.", url)
        server.run([listener])
