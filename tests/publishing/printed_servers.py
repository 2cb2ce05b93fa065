"""Starts the server whose command an export printed."""

import contextlib
import re
import shlex
import socket
import subprocess
import time

import httpx

from ultravox.publishing.serving_commands import PORT


@contextlib.contextmanager
def printed_server(log, *flags):
    """Starts the server that the export printed, on a free port. Gives its address, and the printed request."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    printed = re.sub(rf"(--port |0\.1:){PORT}", rf"\g<1>{port}", log.messages[-1])
    _, server, request = printed.split("\n", 2)
    with subprocess.Popen([*shlex.split(server), *flags], stdin=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", request
        finally:
            process.terminate()
