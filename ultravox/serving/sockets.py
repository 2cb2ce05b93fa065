"""Opens the server's socket, before the model loads, so that a busy port or a missing package is told at once."""

import importlib.util
import socket
from collections.abc import Sequence

from ultravox.model.input_errors import InputError

_PACKAGES = ("fastapi", "uvicorn", "python_multipart")


def listen(host: str, port: int, extra: str, flag: str = "port", packages: Sequence[str] = _PACKAGES) -> socket.socket:
    if missing := [name.replace("_", "-") for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(f"{extra} needs the `{extra}` extra, or: pip install {' '.join(missing)}")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot serve on {host}, port {port}; choose another --{flag}. ({error})") from error
    # asyncio leaves this off for a socket made elsewhere, and each piece of a reply would wait for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
