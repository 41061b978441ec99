"""The study keys that describe a model and its server, and what a request to that model can cost."""

import os
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator
from pydantic_core import to_json

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Budget

DEFAULT_URL = "https://api.openai.com/v1"
DEFAULT_KEY_ENV = "OPENAI_API_KEY"
NEEDS_PRICE = (
    "needs a price for {place}, in USD a million tokens, such as price = {{ input = 3.0, output = 15.0 }}"
)
TEMPLATE_TOKENS = 512
"""Reserved for text that a server adds to a prompt: role markers, a system message, a preamble for tools."""

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
"""The names that the APIs give to the limit on a reply's tokens."""

Parameter = Literal["max_completion_tokens", "response_format", "seed", "stream", "temperature"]
Rate = Annotated[Decimal, Field(ge=0, le=1_000_000)]

# A long name in mixed case is refused, because it is more likely a pasted API key than a variable's name.
_VARIABLE = re.compile(r"|[A-Z_][A-Z0-9_]*|[A-Za-z_][A-Za-z0-9_]{0,29}")
_AZURE_QUERY = re.compile(r"api-version=[A-Za-z0-9.-]{1,40}")


@dataclass(frozen=True)
class Tokens:
    """What one call used. `cached` and `cache_write` are parts of `input`, and `reasoning` of `output`."""

    input: int
    output: int
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0


class Price(Section):
    """US dollars for a million tokens."""

    input: Rate
    output: Rate
    cached_input: Rate | None = None
    cache_write: Rate | None = None

    @property
    def highest_input(self) -> Decimal:
        return max(rate for rate in (self.input, self.cached_input, self.cache_write) if rate is not None)

    def of(self, tokens: Tokens) -> Decimal:
        usd = self.input * tokens.input + self.output * tokens.output
        for rate, amount in ((self.cached_input, tokens.cached), (self.cache_write, tokens.cache_write)):
            if rate is not None:
                usd += (rate - self.input) * amount
        return usd / 1_000_000


class ModelSettings(Section):
    model: str = Field(min_length=1)
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    max_output_tokens: int = Field(4096, ge=1, le=10_000_000)
    reasoning_effort: str | None = None
    price: Price | None = None
    timeout: float = Field(300, gt=0, le=86_400)
    unsupported: tuple[Parameter, ...] = ()

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is not None and (problem := _url_problem(url)):
            raise ValueError(problem)
        return url

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not _VARIABLE.fullmatch(name):
            raise ValueError(
                f'must name an environment variable, such as "{DEFAULT_KEY_ENV}", not hold a key'
            )
        return name

    @property
    def key_variable(self) -> str:
        return DEFAULT_KEY_ENV if self.api_key_env is None else self.api_key_env

    def require_price(self, budget: Budget, place: str) -> None:
        if budget.usd is not None and self.price is None:
            raise BadInput(f"[budget] usd {NEEDS_PRICE.format(place=place)}")

    def credentials(self) -> tuple[str, str]:
        """The server's address and the API key, which may be empty, from this process's environment."""
        url = self.base_url or os.environ.get("OPENAI_BASE_URL") or DEFAULT_URL
        key = os.environ.get(self.key_variable, "").strip()
        if problem := _url_problem(url):
            raise Fault(f"OPENAI_BASE_URL {problem}", FaultKind.FATAL)
        if not key and (self.api_key_env or url.rstrip("/") == DEFAULT_URL):
            raise Fault(
                f'the model "{self.model}" needs a key: set {self.key_variable or DEFAULT_KEY_ENV} '
                "in the environment of the workers",
                FaultKind.FATAL,
            )
        if not (key.isascii() and key.isprintable()):
            raise Fault(
                f"{self.key_variable} contains characters that are not valid in an API key", FaultKind.FATAL
            )
        return url, key

    def request(self, parameters: Json, seed: int) -> Json:
        """The body of a chat completion. `parameters` override the settings, except the output limit."""
        body = {"temperature": self.temperature, "reasoning_effort": self.reasoning_effort, **parameters}
        return self.completed(body | {"model": self.model, "seed": seed}, "max_completion_tokens")

    def completed(self, body: Json, limit_key: str) -> Json:
        """Add the model's name and the output limit, which `body` can only lower."""
        limit = min(body.get(limit_key, self.max_output_tokens), self.max_output_tokens)
        body = body | {"model": self.model, limit_key: limit}
        if limit_key in self.unsupported:
            body["max_tokens"] = limit
        return {
            key: value for key, value in body.items() if value is not None and key not in self.unsupported
        }

    def max_usage(self, request: Json) -> Usage:
        """The most that sending `request` can use. The amount does not depend on the request's seed."""
        prompt, limit = token_upper_bound({**request, "seed": 0}) + TEMPLATE_TOKENS, output_limit(request)
        cases = (Tokens(prompt, limit, *parts) for parts in ((0, 0), (prompt, 0), (0, prompt)))
        return Usage(max(self.usage(tokens).usd for tokens in cases), prompt, limit, model_calls=1)

    def cost(self, input_tokens: int, output_tokens: int) -> Usage:
        return self.usage(Tokens(input_tokens, output_tokens))

    def usage(self, tokens: Tokens) -> Usage:
        """The usage of one call of this size. Its cost in dollars is zero if the model has no price."""
        usd = self.price.of(tokens) if self.price else Decimal(0)
        parts: Json = {"cached_tokens": tokens.cached, "reasoning_tokens": tokens.reasoning}
        return Usage(usd, tokens.input, tokens.output, model_calls=1, **parts)


def output_limit(request: Json) -> int:
    return int(next(request[name] for name in OUTPUT_LIMITS if name in request))


def token_upper_bound(value: object) -> int:
    """A token covers at least one byte of the text, which a tokeniser may first normalise to NFKC."""
    data = to_json(value)
    return max(len(data), len(unicodedata.normalize("NFKC", data.decode()).encode()))


def _url_problem(url: str) -> str | None:
    """Why `url` cannot be used, if it cannot. The text never quotes the address, which may hold a secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if "@" in url or "#" in url or ("?" in url and not _AZURE_QUERY.fullmatch(url.partition("?")[2])):
        return (
            "must not hold credentials, or any query but ?api-version=...; put the key in the variable "
            "that api_key_env names"
        )
    if not valid or not url.isprintable() or " " in url:
        return 'must be an address such as "http://127.0.0.1:8000/v1"'
    return None
