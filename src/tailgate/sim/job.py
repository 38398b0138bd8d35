"""A request inside the engine: how far it has got, and what its client has been given."""

from tailgate.sim.request import Request


class Job:
    __slots__ = (
        "blocks", "context", "delivered", "end", "hold_tokens", "preempted_at", "prefill_left",
        "request", "room", "shared_blocks", "watched",
    )  # fmt: skip

    def __init__(self, request: Request, cacheable: bool, hold_tokens: int) -> None:
        self.request = request
        self.blocks = request.prompt.blocks if cacheable else ()
        self.context = request.prompt.tokens  # Prompt plus the tokens generated so far.
        self.end = self.context + request.output_tokens
        self.prefill_left = 0
        self.room = 0  # Tokens that its KV blocks can hold.
        self.shared_blocks = 0
        self.preempted_at: float | None = None
        self.hold_tokens = hold_tokens  # Above 1 behind a buffering hop.
        self.delivered = 0
        self.watched = request.on_tokens is not None or hold_tokens > 1

    @property
    def generated(self) -> int:
        return self.context - self.request.prompt.tokens

    def deliver(self) -> None:
        """Hand the client the tokens it has not seen, unless a hop is still collecting them."""
        request = self.request
        generated = request.truth.generated_tokens = self.generated
        fresh = generated - self.delivered
        if fresh < self.hold_tokens and self.context < self.end:
            return
        first = not self.delivered
        self.delivered = generated
        if first and request.on_first_token:
            request.on_first_token(request)
        if request.on_tokens and request.outcome in (None, "ok"):
            request.on_tokens(request, fresh)
