"""The parts of a cohort file that describe models and money."""

from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

SCRIPTED = "scripted"
RUN_LIMITS = {"run_tokens", "run_cost", "run_seconds"}


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A table of a cohort file. A misspelt key is an error."""


class ModelSpec(Settings, frozen=True):
    """A chat model. In a file, a plain string stands for a table that has only `name`."""

    name: str = Field(min_length=1)
    """Whatever `init_chat_model` takes, or `scripted`."""
    base_url: str | None = None
    """The `http://` or `https://` address of another server that speaks the provider's protocol."""
    api_key_env: str | None = None
    """The environment variable that holds the key, where it is not the provider's usual one."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to `init_chat_model`, such as `temperature`."""

    @property
    def scripted(self) -> bool:
        return self.name.partition(":")[0] == SCRIPTED

    @property
    def variant(self) -> str | None:
        """What follows `scripted:`."""
        return self.name.partition(":")[2] or None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        if "@" in urlsplit(self.base_url or "").netloc:
            raise ValueError("a key must not be in the file; name its variable with api_key_env")
        return self

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if self.base_url and urlsplit(self.base_url).scheme not in ("http", "https"):
            raise ValueError("base_url is not a web address; start it with http:// or https://")
        return self


class Price(Settings, frozen=True):
    """Dollars for a million tokens."""

    input: NonNegativeFloat
    """For input tokens."""
    output: NonNegativeFloat
    """For output tokens."""
    cached_input: NonNegativeFloat | None = None
    """For input that the provider read from its cache. The default is the `input` price."""
    cache_write: NonNegativeFloat | None = None
    """For input that the provider wrote to its cache. The default is the `input` price."""


class Budget(Settings, frozen=True):
    """Limits for each episode and for the run. `cost` is in dollars."""

    model_calls: PositiveInt = 100
    """For one episode, a planner and its workers together. On AppWorld the default is 400."""
    tokens: PositiveInt | None = None
    """For one episode."""
    cost: PositiveFloat | None = None
    """For one episode."""
    seconds: PositiveFloat = 1800
    """An episode's own time, without queueing, judges or simulated users. AppWorld's default is 5400."""
    run_tokens: PositiveInt | None = None
    """What the run may use over all its starts."""
    run_cost: PositiveFloat | None = None
    """What the run may pay over all its starts. `--max-cost` sets it."""
    run_seconds: PositiveFloat | None = None
    """For one start of the command."""

    @model_validator(mode="before")
    @classmethod
    def _fold_agent_seconds(cls, table: Any) -> Any:
        """Files of earlier releases may have a second time limit, `agent_seconds`. The lower one holds."""
        if not isinstance(table, dict) or "agent_seconds" not in table:
            return table
        folded = {key: value for key, value in table.items() if key != "agent_seconds"}
        if limits := [table[key] for key in ("seconds", "agent_seconds") if table.get(key) is not None]:
            folded["seconds"] = min(map(TypeAdapter(PositiveFloat).validate_python, limits))
        return folded

    def only_for_run(self) -> "Budget":
        """The budget of a judge or a simulated user, which counts only against the run's limits."""
        return Budget(model_calls=10**6, seconds=10**9, **self.model_dump(include=RUN_LIMITS))

    def for_episode(self) -> dict[str, float | None]:
        return self.model_dump(exclude=RUN_LIMITS)


class Retry(Settings, frozen=True):
    """How a model call that fails for a transient reason is tried again."""

    attempts: PositiveInt = 6
    """Tries of one call. Up to ten 429s that the run's other calls caused are not counted."""
    first_wait: NonNegativeFloat = 1
    """Seconds before the second try. Each later wait is twice as long, unless the server says how long."""
    max_wait: NonNegativeFloat = 900
    """The longest wait in seconds, even if the server asks for more."""
    timeout: PositiveFloat = 300
    """Seconds for one try, or for one MCP call."""
