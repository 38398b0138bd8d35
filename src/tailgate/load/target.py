"""What load is sent to, and the form of request that it takes."""

from dataclasses import dataclass, field

from tailgate.load.api import Api, request_headers
from tailgate.wire.values import Json


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str = field(repr=False)
    model: str
    api: Api = "openai"
    key: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    bearer: bool = False
    ignore_eos: bool = False  # makes an engine write all `max_tokens`. Providers reject the field
    ask_for_usage: bool = True
    limit_field: str = "max_tokens"

    def headers(self, run: str) -> dict[str, str]:
        return request_headers(self.api, run, self.key, self.bearer, self.admin_token)

    def settings(self, max_tokens: int) -> Json:
        """All of a request body but its prompt."""
        body: Json = {"model": self.model, "stream": True, self.limit_field: max_tokens}
        if self.api == "openai" and self.ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        if self.ignore_eos:
            body["ignore_eos"] = True
        return body
