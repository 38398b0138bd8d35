"""What a request cost, and what the cache saved, in the currency of the prices."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated

from pydantic import BeforeValidator

from tailgate.config.section import Section
from tailgate.config.units import parse_amount

_PER_TOKENS = 1_000_000

Amount = Annotated[float, BeforeValidator(parse_amount)]


class Price(Section):
    """Per million tokens. Token counts are the Record's: input includes cached and written."""

    input: Amount
    cached: Amount | None = None
    cache_write: Amount | None = None
    output: Amount | None = None

    @property
    def read_discount(self) -> float:
        """What a million tokens cost less when they are cached."""
        return 0.0 if self.cached is None else self.input - self.cached

    @property
    def write_premium(self) -> float:
        """What a million tokens cost more when they are written to the cache."""
        return 0.0 if self.cache_write is None else self.cache_write - self.input

    def cost(
        self,
        input_tokens: int | None,
        cached_tokens: int | None,
        cache_write_tokens: int | None,
        output_tokens: int | None,
    ) -> float | None:
        """None if a count that would change the sum is unknown, or output has no price."""
        saving = self.saving(cached_tokens, cache_write_tokens)
        if input_tokens is None or saving is None:
            return None
        if output_tokens != 0 and self.output != 0 and None in (output_tokens, self.output):
            return None
        uncached = input_tokens * self.input + (output_tokens or 0) * (self.output or 0)
        return max(uncached / _PER_TOKENS - saving, 0.0)

    def saving(self, cached_tokens: int | None, cache_write_tokens: int | None) -> float | None:
        """Against no cache at all. Negative when writes cost more than reads saved."""
        if cached_tokens is None and self.read_discount:
            return None
        # An upstream that bills for writes reports them.
        written = (cache_write_tokens or 0) * self.write_premium
        return ((cached_tokens or 0) * self.read_discount - written) / _PER_TOKENS


def price_for(prices: Mapping[str, Price], model: str | None) -> Price | None:
    """The most specific glob wins, whatever the order: tools such as Helm sort keys."""
    if model is None:
        return None
    if model in prices:
        return prices[model]
    glob = _best_glob(tuple(prices), model)
    return None if glob is None else prices[glob]


@lru_cache(256)
def _best_glob(globs: tuple[str, ...], model: str) -> str | None:
    matching = [glob for glob in globs if fnmatchcase(model, glob)]
    return max(matching, key=_literal_length, default=None)


def _literal_length(glob: str) -> int:
    return len(glob) - glob.count("*") - glob.count("?")
