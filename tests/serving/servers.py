"""A real server on loopback, in this process, and the parts of requests."""

import base64
import contextlib
import io
import threading
import time
from dataclasses import dataclass

import httpx
import openai
import soundfile
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.recordings import speech
from ultravox.engine.generate.responder import Responder
from ultravox.serving.routes import Service
from ultravox.serving.running import http_server, tls_options
from ultravox.serving.settings import ServeSettings
from ultravox.serving.sockets import listen, url_of

PROMPT = "Write this: <|audio|>"
TEXTS = ["up", "down two", "left right one", "yes no go stop", "two one"]


def wav(samples, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format="WAV")
    return file.getvalue()


def audio(file):
    """A part with a file's bytes, or with some words as tones."""
    data = base64.b64encode(wav(speech(file)) if isinstance(file, str) else file).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts],
    }


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class Served:
    url: str
    responder: Responder
    client: openai.OpenAI
    http: httpx.Client

    def ask(self, *messages, stream=False, **options):
        """The completion, which the client itself puts together if it is streamed."""
        options = {"model": "any", "messages": list(messages), **options}
        if not stream:
            return self.client.chat.completions.create(**options)
        state = ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def words(self, *messages, **options):
        return self.ask(*messages, **options).choices[0].message.content

    def load(self):
        health = self.http.get("/health").json()
        return health["running"], health["waiting"]

    @contextlib.contextmanager
    def endless(self, delay=0.01):
        """The model writes one word for ever, and slowly, as a lost one does."""
        (word,) = self.responder.processor.chat.encode(" go")

        def lost(_head, _inputs, scores):
            time.sleep(delay)
            scores[..., word] = 1e4

        with self.responder.runner.model.language_model.get_output_embeddings().register_forward_hook(lost):
            yield


@contextlib.contextmanager
def serving(model, with_page=False, **keys):
    settings = ServeSettings(model=str(model), data_type="float32", **{"device": "cpu"} | keys)
    service = Service(settings)
    server = http_server(service.app(None, with_page), **tls_options(settings))
    with listen(settings.host, 0, "serve") as listener, service.engine:
        url, thread = url_of(listener), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with (
                openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
                httpx.Client(base_url=url, timeout=60) as http,
            ):
                yield Served(url, service.responder, client, http)
        finally:
            server.should_exit = True
            thread.join()
