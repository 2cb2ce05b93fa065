"""Errors in OpenAI's form."""

import logging
from typing import Any

import pydantic
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ultravox.model.input_errors import InputError
from ultravox.model.request import TooLong

log = logging.getLogger(__name__)

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    503: "server_error",
    429: "rate_limit_error",
    500: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(InputError):
    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """A fault of ours is logged, and the caller is told no more than that."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, TooLong):
            limit = "That is the server's max_context_tokens, or all that the LLM takes."
            return cls(f"{error} {limit}", "context_length_exceeded", "messages")
        if isinstance(error, InputError):
            return cls(str(error))
        if isinstance(error, HTTPException):
            return cls(error.detail, status=error.status_code)
        if isinstance(error, pydantic.ValidationError):
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:200]
            reason = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            return cls(f"{param or 'The body'}: {reason}.", param=param or None)
        log.error("A request failed.", exc_info=error)
        return cls("The server failed on this request. Its log has the cause.", status=500)

    @property
    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))
