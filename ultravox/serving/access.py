"""Who may call the server. With no key, that is only programs and pages that name it as this machine does."""

import contextlib
import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from ultravox.serving.refusals import Refusal


def _is_own_name(host: str, others: Sequence[str]) -> bool:
    """No site can make a browser send one of these for an address that the site chose."""
    with contextlib.suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", *map(str.lower, others)) or bool(ipaddress.ip_address(name))
    return False


@dataclass(frozen=True)
class Access:
    """`hosts` is the server's names beside localhost and its addresses."""

    key: str | None
    hosts: Sequence[str] = ()

    def check(self, headers: Headers) -> None:
        if self.key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            given_key = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
            if not secrets.compare_digest(given_key, self.key.strip().encode()):
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise Refusal(message, "invalid_api_key", status=401)
        elif not _is_own_name(host := headers.get("host", ""), self.hosts):
            message = "This server has no key, so it answers only to its address, to localhost and to allowed_hosts."
            raise Refusal(message, "foreign_host", status=403)
        elif "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower():
            raise Refusal("This server has no key, so it answers no other site's pages.", "foreign_origin", status=403)
