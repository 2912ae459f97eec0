"""What a model call costs: by the cohort file's price where it has one, and else by genai-prices.

The library's prices are bundled with it, so looking one up needs no network.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from handoff_gate_cohorts.settings import SCRIPTED, Price
from handoff_gate_evals.records.episode import TokenUse

LIBRARY = "genai-prices"
_USUAL_TIERS = (None, "default", "auto", "standard", "standard_only", "on_demand")


class Bill(NamedTuple):
    """What one reply used, and its dollars. Each is None where it is unknown."""

    use: TokenUse | None = None
    cost: float | None = None

    @property
    def tokens(self) -> int:
        """0 for a reply without usage."""
        return self.use.input + self.use.output if self.use else 0


@dataclass(frozen=True)
class Tariff:
    """One model's prices."""

    model: str
    """As `provider:name`."""
    given: Price | None = None
    address: str | None = None
    """The model's server. A reseller that the library knows has prices of its own."""
    asked_tier: str | None = None
    """The service tier in the model's settings, which counts where a reply does not name one."""

    @classmethod
    def of(cls, name: str, prices: Mapping[str, Price], model: BaseChatModel | None = None) -> Self:
        """`prices` are a cohort file's, which can name a model with or without its provider."""
        given = prices.get(name) or prices.get(name.partition(":")[2])
        tier = getattr(model, "service_tier", None)
        address = getattr(model, "openai_api_base", None) or getattr(model, "anthropic_api_url", None)
        return cls(name, given, address, getattr(tier, "value", tier))

    def bill(self, reply: AIMessage) -> Bill:
        """The tokens of a reply by what they cost, and their dollars."""
        usage = reply.usage_metadata
        if not (usage and usage["total_tokens"]):
            return Bill()
        # On OpenAI's flex and priority tiers, LangChain puts the tier's name before these keys.
        details: dict[str, Any] = dict(usage.get("input_token_details", {}))
        read = sum(count or 0 for key, count in details.items() if key.endswith("cache_read"))
        written = sum(count or 0 for key, count in details.items() if key.endswith("cache_creation"))
        for_an_hour = details.get("ephemeral_1h_input_tokens") or 0
        use = TokenUse(
            model=self.model,
            input=usage["input_tokens"],
            cache_read=read,
            cache_write=written or for_an_hour + (details.get("ephemeral_5m_input_tokens") or 0),
            # Some servers count reasoning only in the total, and it is billed as output.
            output=max(usage["output_tokens"], usage["total_tokens"] - usage["input_tokens"]),
        )
        tier = reply.response_metadata.get("service_tier") or self.asked_tier
        use.listed_cost = self.listed_cost(use, tier, for_an_hour)
        return Bill(use, dollars(use, self.given))

    def listed_cost(self, use: TokenUse, tier: str | None = None, for_an_hour: int = 0) -> float | None:
        """One call's dollars by the library. `for_an_hour` of its cache writes were of the dearer kind."""
        if (rates := self._rates(tier, use.input)) is None:
            return None
        price = _as_price(rates)
        usual_write = price.input if price.cache_write is None else price.cache_write
        surcharge = for_an_hour * (rates.get("cache_write_1h_mtok", usual_write) - usual_write) / 1e6
        return (dollars(use, price) or 0) + surcharge + rates.get("requests_kcount", 0) / 1000

    def price(self) -> Price | None:
        """Today's price on the usual tier, for a prompt of ordinary length."""
        if self.given or (rates := self._rates(None, 0)) is None:
            return self.given
        return _as_price(rates)

    def _rates(self, tier: str | None, prompt_tokens: int) -> dict[str, float] | None:
        """The library's rates now, by its names. None where it lacks the model, or its service tier."""
        if (model := _listed(self.model, self.address)) is None:
            return None
        context = None if tier in _USUAL_TIERS else {"service_tier": tier}
        if context and not any(variant.when == context for variant in model.price_variants or ()):
            return None
        rates = vars(model.get_prices(datetime.now(UTC), context))
        return {name: _rate_for(rate, prompt_tokens) for name, rate in rates.items() if rate is not None}

    def described(self) -> dict[str, Any] | None:
        """The price as a run folder states it."""
        if (price := self.price()) is None:
            return None
        source = "cohort file" if self.given else f"{LIBRARY} {version(LIBRARY)}"
        return price.model_dump() | {"source": source}


def dollars(use: TokenUse, given: Price | None) -> float | None:
    """A given price holds for every service tier and length of prompt."""
    if given is None:
        return use.listed_cost
    parts = (
        (use.input - use.cache_read - use.cache_write, given.input),
        (use.cache_read, given.input if given.cached_input is None else given.cached_input),
        (use.cache_write, given.input if given.cache_write is None else given.cache_write),
        (use.output, given.output),
    )
    return sum(tokens * price for tokens, price in parts) / 1e6


def _as_price(rates: dict[str, float]) -> Price:
    return Price(
        input=rates.get("input_mtok", 0),
        output=rates.get("output_mtok", 0),
        cached_input=rates.get("cache_read_mtok"),
        cache_write=rates.get("cache_write_mtok"),
    )


def _rate_for(rate: Any, prompt_tokens: int) -> float:
    """Some rates rise for the whole call once its prompt passes a length."""
    reached = [step.price for step in getattr(rate, "tiers", ()) if prompt_tokens > step.start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))


@cache
def _listed(model: str, address: str | None) -> Any:
    """The library's entry for a model, or None."""
    if model.startswith(SCRIPTED):
        return None
    from genai_prices.data_snapshot import get_snapshot  # A scripted run need not load the prices.

    library, (provider_name, colon, name) = get_snapshot(), model.partition(":")
    seller = None
    with suppress(LookupError):
        seller = library.find_provider(None, None, address) if address else None
    try:
        return library.find_provider_model(name or model, seller, provider_name if colon else None, None)[1]
    except LookupError:
        return None
