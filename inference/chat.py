"""Turns a conversation into a prompt, with the tokens that it would have had in training."""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

from ..data.chat import prompt_ids
from ..data.errors import DataError
from ..data.formats.conversations import Message, make_conversation
from .requests import RequestError


def chat_prompt(
    tokenizer: Any, messages: list[Message], tools: Any = None, options: Mapping[str, Any] | None = None
) -> list[int]:
    """Returns the ids up to where the assistant's next answer begins. A special token that a message spells stays text.

    The messages and tools are in OpenAI's style, and `options` are the template's variables.
    """
    check_template(tokenizer)
    try:
        return prompt_ids(tokenizer, make_conversation(messages, "The conversation", tools, options))
    except DataError as error:
        raise RequestError(str(error)) from error


def check_template(tokenizer: Any) -> None:
    if tokenizer.chat_template is None:
        raise RequestError("This model has no chat template. Tune it on conversations, or give it a plain prompt.")


@functools.lru_cache(maxsize=8)
def transient_tokens(tokenizer: Any, template: str) -> int:
    """Counts the tokens at the end of a prompt that the history leaves out, such as Qwen3.5's empty thought.

    `template` is the tokenizer's own, and only keys the cache.
    """
    question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    now = chat_prompt(tokenizer, [question])
    try:
        later = chat_prompt(tokenizer, [question, answer, question])
    except RequestError:  # the template allows no second turn
        return 0
    return len(now) - len(list(itertools.takewhile(bool, map(operator.eq, now, later))))
