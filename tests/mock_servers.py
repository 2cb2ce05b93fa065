"""Servers on loopback that stand in for remote ones."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def serving(handle):
    """`handle(method, path, headers, body)` gives (status, JSON or bytes, headers), or None to drop the connection."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            reply = handle(
                self.command, self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))
            )
            if reply is not None:
                status, body, headers = reply
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_POST = do_PUT = do_HEAD = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def chat_server(answer):
    """An OpenAI-compatible server. `answer(request, headers)` gives the reply's text, or an HTTP status."""

    def handle(_method, path, headers, body):
        reply = answer(json.loads(body), headers) if path == "/v1/chat/completions" else 404
        if isinstance(reply, int):
            return reply, {"error": "refused"}, {}
        return 200, {"choices": [{"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}]}, {}

    return serving(handle)
