"""Renders conversations with a chat template, in the form that this template takes them.

Templates do not declare what they support, and most ignore what they do not. So each is tried on short examples.
"""

import inspect
import json
from functools import cached_property
from typing import Any

from ...common.errors import one_line
from ..errors import DataError
from ..formats.conversations import REASONING_KEYS, Conversation, Message
from .escaping import escape_character, escaped, special_spellings
from .sources import TOOLS_AS_TEXT

MARK = "Xq7Mark"  # This stands for a text in the examples, and passes through any Jinja filter unchanged.
QUESTION = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": MARK}
STANDARD_ROLES = ("system", "user", "assistant", "tool")
THINK_TAGS = ("<think>", "</think>")


def example_call(*names: str, as_json: bool = False) -> list[Message]:
    """Returns an answer that calls these functions, followed by their results."""
    arguments = json.dumps({"key": MARK}) if as_json else {"key": MARK}
    ids = [f"call{number:05d}" for number in range(len(names))]  # Mistral's templates want nine characters
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, name in zip(ids, names)
    ]
    results = [
        {"role": "tool", "tool_call_id": id_, "name": name, "content": f"{name}Result"} for id_, name in zip(ids, names)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def uses_tools(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any(
        "tool_calls" in one or one["role"] == "tool" for one in conversation.messages
    )


def template_source(tokenizer: Any, conversation: Conversation) -> str:
    """Returns the template for a conversation. A tokenizer may have a second one for tools."""
    try:
        return tokenizer.get_chat_template(tools=conversation.tools)
    except ValueError:
        raise DataError("The tokenizer has no default chat template. Name one of its templates `default`.") from None


def prompt_ids(tokenizer: Any, conversation: Conversation) -> list[int]:
    """Returns the ids that a model reads before it writes the next answer, exactly as in training."""
    template = Template(tokenizer, template_source(tokenizer, conversation))
    conversation, escape = template.fit(conversation)
    text = template.render(conversation.messages, conversation, generation_prompt=True)
    pieces = tokenizer(text.split(escape), add_special_tokens=False, split_special_tokens=False, verbose=False)
    return [token for ids in pieces["input_ids"] for token in ids]


class Template:
    """One Jinja template, with the tokenizer that supplies its special tokens. `name` is for errors."""

    def __init__(self, tokenizer: Any, source: str, name: str = "The chat template") -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.name = name
        self._special = special_spellings(tokenizer)
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._shown_roles: dict[tuple[str, bool], bool] = {}
        self._wants_parts = False  # The templates of vision models take content only as a list of parts.
        self._wants_parts = MARK not in self._try([QUESTION, ANSWER]) and MARK in self._try(
            _as_parts([QUESTION, ANSWER])
        )

    def fit(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Returns the conversation as `render` takes it, and the character that escapes special tokens in its texts."""
        messages, place, tools, options = conversation
        if reserved := sorted(options.keys() & self._reserved):
            raise DataError(
                f"{place}: {reserved[0]} is no variable of a template. Remove it from chat_template_kwargs."
            )
        if not messages:
            raise DataError(f"{place} has no messages. Add one.")
        if any(len(message.get("tool_calls", ())) > 1 for message in messages) and not self._takes_parallel_calls:
            messages = self._one_call_at_a_time(messages, place)
        escape = escape_character([messages, tools, options], place)
        messages = [self._fit_message(message, index == 0, escape, place) for index, message in enumerate(messages)]
        tools, options = escaped([tools, dict(options)], self._special, escape)
        return Conversation(messages, place, tools, options), escape

    def render(self, messages: list[Message], conversation: Conversation, generation_prompt: bool = False) -> str:
        """Returns the text of some messages, with the tools and the options of the conversation that they come from."""
        try:
            return self._apply(
                self.with_tools if uses_tools(conversation._replace(messages=messages)) else self.source,
                messages,
                tools=conversation.tools,
                add_generation_prompt=generation_prompt,
                **conversation.options,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(
                f"{self.name} fails on {conversation.place}: {one_line(error)}. Change the messages or the template."
            ) from error

    @cached_property
    def has_tool_syntax(self) -> bool:
        """Tells whether the template itself writes a tool call and its result."""
        return self._shows_calls(as_json=False) or self._shows_calls(as_json=True)

    @cached_property
    def with_tools(self) -> str:
        """Returns the source, extended to write tools as text if it has no syntax for them."""
        return self.source if self.has_tool_syntax else TOOLS_AS_TEXT + self.source

    @cached_property
    def _wants_json_arguments(self) -> bool:
        return self.has_tool_syntax and not self._shows_calls(as_json=False)

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        calls = example_call("firstTool", "secondTool", as_json=self._wants_json_arguments)[:1]
        return not self.has_tool_syntax or "secondTool" in self._try([QUESTION, *calls])

    @cached_property
    def _takes_text_and_reasoning_with_a_call(self) -> bool:
        call, _ = example_call("tool", as_json=self._wants_json_arguments)
        both = call | dict.fromkeys(("content", *REASONING_KEYS), "Wait")
        return not self.has_tool_syntax or bool(self._try([QUESTION, both]))

    def _shows_calls(self, as_json: bool) -> bool:
        call, result = example_call("someTool", as_json=as_json)
        alone = self._try([QUESTION, call])
        is_python = repr({"key": MARK}) in alone  # the template prints arguments as they come
        return MARK in alone and not is_python and result["content"] in self._try([QUESTION, call, result])

    def _fit_message(self, message: Message, is_first: bool, escape: str, place: str) -> Message:
        role = message["role"]
        if role == "developer" and not ("developer" in self.source and self._shows_role(role, is_first)):
            role = "system"
        if role not in STANDARD_ROLES and f"'{role}'" not in self.source and f'"{role}"' not in self.source:
            raise DataError(  # a misspelt "assistant" would otherwise be read, and never trained on
                f"{self.name} knows no role {role!r}, as in {place}. Call it one of {', '.join(STANDARD_ROLES)}."
            )
        if role not in ("user", "assistant", "tool") and not self._shows_role(role, is_first):
            where = "" if is_first else " after the first"
            raise DataError(
                f"{self.name} leaves out messages{where} with the role {role!r}, as in {place}. "
                "Change their role or the template."
            )
        message = escaped(message | {"role": role}, self._special, escape)
        if role != "assistant":
            return message
        for tag in THINK_TAGS:  # the model writes these itself, and templates look for them
            message["content"] = message["content"].replace(tag[0] + escape + tag[1:], tag)
        if "tool_calls" in message and self._wants_json_arguments:
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if reasoning := message.get("reasoning_content"):
            if "tool_calls" in message and message["content"] and not self._takes_text_and_reasoning_with_a_call:
                reasoning, message["content"] = f"{reasoning}\n\n{message['content']}", ""  # gpt-oss has one channel
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        return message

    def _shows_role(self, role: str, is_first: bool) -> bool:
        if (role, is_first) not in self._shown_roles:
            earlier = [] if is_first else [QUESTION, ANSWER | {"content": "Hi"}]
            text = self._try([*earlier, {"role": role, "content": MARK}, QUESTION])
            # A template that raises here gives its own reason later.
            self._shown_roles[role, is_first] = not text or MARK in text
        return self._shown_roles[role, is_first]

    def _one_call_at_a_time(self, messages: list[Message], place: str) -> list[Message]:
        """Makes each of several calls in one answer an answer of its own, followed by its result."""
        serial: list[Message] = []
        rest = messages[::-1]
        while rest:
            message = rest.pop()
            if len(calls := message.get("tool_calls", ())) < 2:
                serial.append(message)
                continue
            results = []
            while rest and rest[-1]["role"] == "tool":
                results.append(rest.pop())
            if len(results) != len(calls):
                raise DataError(
                    f"{self.name} takes one tool call at a time, and {place} has {len(calls)} calls with "
                    f"{len(results)} results. Give each call its result."
                )
            order = {call.get("id"): index for index, call in enumerate(calls)}
            results.sort(key=lambda result: order.get(result.get("tool_call_id"), 0))
            for call, result in zip(calls, results):
                serial += [message | {"tool_calls": [call]}, result]
                message = {"role": "assistant", "content": "", **({"weight": 0} if "weight" in message else {})}
        return serial

    def _try(self, messages: list[Message]) -> str:
        """Returns the text of an example, which is empty if the template refuses it."""
        try:
            return self._apply(self.source, messages)
        except Exception:  # a template is a program, and can raise anything
            return ""

    def _apply(self, source: str, messages: list[Message], **settings: Any) -> str:
        if self._wants_parts and source is not self.source:
            raise ValueError("it is a vision model's template, which has no place for tools")
        messages = _as_parts(messages) if self._wants_parts else messages
        return self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **settings)


def _as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
