"""The options of `serve` and `demo`. The docstrings are the text of `--help`."""

import os
from dataclasses import dataclass, field

from ultravox.cli.typed_values import KEEPS_EMPTY
from ultravox.cli.value_checks import at_least
from ultravox.model.input_errors import InputError
from ultravox.serving.reply_settings import ReplySettings

LOOPBACK = "127.0.0.1"


@dataclass
class ServerSettings(ReplySettings):
    """What `serve` and `demo` share. The options of a reply are defaults, which a request may override."""

    port: int = 8000
    """The port. 0 takes a free one, which the log names."""
    allowed_hosts: list[str] = field(default_factory=list)
    """The names that a server with no key answers to, beside localhost and its addresses, as behind a proxy."""
    max_body_mb: float = 32
    """The largest request, in MiB."""
    max_audio_duration_secs: float = 3600
    """The most audio in one request, all its clips together."""
    max_context_tokens: int = 8192
    """The most tokens in a prompt and its reply, if the LLM takes so many. As many of recent clips are kept."""
    max_running: int = 16
    """The most requests that are answered at once. As many recent prompts are kept."""
    max_waiting: int = 64
    """The most requests that wait for a place among those. More are refused with status 429."""

    def check(self) -> None:
        super().check()
        if not 0 <= self.port < 65536:
            raise InputError(f"port must be from 0 to 65535, not {self.port}.")
        at_least(0.001, self, "max_body_mb", "max_audio_duration_secs")
        at_least(1, self, "max_context_tokens", "max_running")
        at_least(0, self, "max_waiting")


@dataclass
class ServeSettings(ServerSettings):
    """Where to listen, and who may call."""

    host: str = LOOPBACK
    """The address to listen on. 0.0.0.0 lets other machines call."""
    api_key: str | None = field(default=None, metadata={KEEPS_EMPTY: True})
    """The bearer token that callers must send. Unset: ULTRAVOX_API_KEY, or beyond loopback a new one."""
    no_api_key: bool = False
    """Need no key, though other machines can call."""
    tls_cert: str | None = None
    """Serve HTTPS with this certificate, a PEM file, so that no one on the way reads the key or the audio."""
    tls_key: str | None = None
    """The certificate's private key. Unset: it is in tls_cert."""
    wyoming_port: int | None = None
    """Also speak Wyoming on this port, so that Home Assistant gets transcripts and intents. 0 takes a free one."""
    wyoming_host: str = LOOPBACK
    """The address for Wyoming. It has no key and no TLS, so 0.0.0.0 lets every machine that can reach it call."""

    @property
    def key(self) -> str | None:
        return os.environ.get("ULTRAVOX_API_KEY") if self.api_key is None else self.api_key

    def check(self) -> None:
        super().check()
        # Each is what an unset shell variable gives, and would let in more callers than was meant.
        if not self.host.strip():
            raise InputError("host is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")
        if not self.wyoming_host.strip():
            raise InputError("wyoming_host is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")
        if not 0 <= (self.wyoming_port or 0) < 65536:
            raise InputError(f"wyoming_port must be from 0 to 65535, not {self.wyoming_port}.")
        if self.key is not None and not self.key.strip():
            raise InputError("api_key or ULTRAVOX_API_KEY is empty. Give a key, or leave it out to need none.")
        if self.no_api_key and self.key is not None:
            raise InputError("no_api_key contradicts api_key or ULTRAVOX_API_KEY. Set only one.")
        if self.tls_key and not self.tls_cert:
            raise InputError("tls_key needs tls_cert.")


@dataclass
class DemoSettings(ServerSettings):
    """The page to serve. It sends the whole conversation with each turn, so its limits are on that."""

    port: int = 7860
    """The port on 127.0.0.1. 0 takes a free one, which the log names."""
    max_body_mb: float = 300
    """The largest conversation, in MiB."""
    max_audio_duration_secs: float = 3600
    """The most audio in a conversation."""
    max_running: int = 2
    """The most replies that are written at once."""
