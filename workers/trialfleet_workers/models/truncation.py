"""Notices when a server has silently cut a prompt to fit its context, as Ollama does.

The only sign is a low `prompt_tokens`. The model's tokeniser is unknown, so the count is compared with an
estimate that errs low: a wrong alarm would pause the run again at every retry.
"""

import re
from collections.abc import Iterator

from trialfleet_core.digests import Json

SMALLEST_CONTEXT = 1024
"""A count below this is no context size. It comes from a server that leaves out tokens that it had cached."""
SURELY_CUT = 0.6
"""A count below this fraction of the estimate is too low for any tokeniser."""
KEPT_TOKENS = 5
"""Ollama cuts to its context size, or to half of it plus a few tokens that it keeps from the start."""

_WORD = re.compile(r"[^\W\d_]{1,9}|\d{1,4}")
_PUNCTUATION = re.compile(r"[^\w\s]+")


def was_truncated(request: Json, prompt_tokens: int) -> bool:
    if prompt_tokens < SMALLEST_CONTEXT:
        return False
    power_of_two = 1 << (prompt_tokens + 1).bit_length() - 1
    at_context_size = prompt_tokens - power_of_two <= KEPT_TOKENS
    return prompt_tokens < token_lower_bound(request) * (1 if at_context_size else SURELY_CUT)


def token_lower_bound(request: Json) -> int:
    """Each word or number takes a token. Punctuation counts half, since it may join a word's token."""
    text = "\n".join(_texts(request))
    return len(_WORD.findall(text)) + len(_PUNCTUATION.findall(text)) // 2


def _texts(request: Json) -> Iterator[str]:
    """The model's own earlier messages are skipped, because chat templates remove the thinking in them."""
    for message in request.get("messages", ()):
        if message.get("role") != "assistant":
            content = message.get("content", "")
            yield from [content] if isinstance(content, str) else (str(p.get("text", "")) for p in content)
