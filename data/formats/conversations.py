"""Reads the usual layouts of chat data as one kind of conversation, whose messages are those that templates take."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ..errors import DataError
from .text_files import check_text

Message = dict[str, Any]

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
# The columns of a question and of its answer. Alpaca and Dolly add to the question in `input` and `context`.
PAIRS = (
    ("prompt", "completion"), ("instruction", "output"), ("instruction", "response"), ("prompt", "response"),
    ("question", "answer"), ("question", "response"), ("query", "response"), ("input", "output"),
)  # fmt: skip
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
SIDE_COLUMNS = (
    "system", "system_prompt", "history", "input", "context", "label", "tools", "functions", "documents",
    "chat_template_kwargs", *REASONING_KEYS,
)  # fmt: skip
ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant",
    "ai": "assistant", "function_call": "assistant", "function": "tool", "observation": "tool",
    "function_response": "tool",
}  # fmt: skip
WEIGHT_KEYS = ("weight", "train", "training", "loss")  # OpenAI, Axolotl and ms-swift mask an answer with these keys.
TEXT_PARTS = ("text", "input_text", "output_text")


class Conversation(NamedTuple):
    messages: list[Message]  # the result of `normalise_messages`
    place: str  # the file and line, for an error
    tools: list[dict[str, Any]] | None = None
    options: Mapping[str, Any] = MappingProxyType({})  # variables for the template, such as enable_thinking


def conversation_columns(names: list[str]) -> list[str]:
    """Returns the columns that make up a table's conversations, or none if it has no known layout."""
    layouts = [*((name,) for name in MESSAGE_COLUMNS), *PAIRS]
    main = next((layout for layout in layouts if set(layout) <= set(names)), ())
    return [*main, *(name for name in SIDE_COLUMNS if main and name in names and name not in main)]


def read_conversation(row: dict[str, Any], place: str, column: str | None = None) -> Conversation | None:
    """Returns a row's conversation, or None if it is empty. `column` is the user's name for its messages."""
    if column is None and not (columns := conversation_columns(list(row))):
        raise DataError(f"{place}: the columns {list(row)[:20]} lack a question or its answer. Give every row both.")
    column = column or next((name for name in columns if name in MESSAGE_COLUMNS), None)
    messages = _pair(row, place) if column is None else row[column]
    if not messages:
        return None
    options = _parsed(row.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs", place)
    if isinstance(documents := row.get("documents"), list) and {type(document) for document in documents} == {dict}:
        options = {"documents": documents, **options}
    conversation = make_conversation(messages, place, row.get("tools") or row.get("functions"), options)
    system = row.get("system") or row.get("system_prompt")
    if isinstance(system, str | list) and conversation.messages[0]["role"] != "system":
        conversation.messages[:0] = normalise_messages([{"role": "system", "content": system}], place)
    return conversation


def make_conversation(
    messages: Any, place: str, tools: Any = None, options: Mapping[str, Any] | None = None
) -> Conversation:
    """Returns a checked conversation from OpenAI-style messages and tools, and the template's variables."""
    options = {name: value for name, value in (options or {}).items() if value is not None}
    tools = _parsed(tools or options.pop("tools", None) or [], list, "tools", place)
    tools = [without_nulls(_parsed(tool, dict, "a tool", place), keep=("default", "const")) for tool in tools]
    tools = [{"type": "function", "function": _with_schema(tool)} if "name" in tool else tool for tool in tools]
    for tool in tools:
        if isinstance(function := tool.get("function"), dict) and isinstance(function.get("parameters"), str):
            function["parameters"] = _parsed(function["parameters"], dict, "a tool's parameters", place)
    check_text(json.dumps([tools, options], ensure_ascii=False, default=str), place)
    return Conversation(normalise_messages(messages, place), place, tools or None, options)


def normalise_messages(messages: Any, place: str) -> list[Message]:
    """Converts messages in OpenAI's, ShareGPT's or Anthropic's style to the one that chat templates take.

    Each result has a `role` and a string `content`, and no null. It may have `reasoning_content`, `tool_calls` whose
    arguments are dictionaries, and `weight: 0` if it must not be trained on. Other keys pass through.
    """
    if not isinstance(messages, list):
        raise DataError(f"{place}: expected a list of messages, found {repr(messages)[:60]}. Store it as one.")
    normal = [one for message in messages for one in _normalise(_parsed(message, dict, "a message", place), place)]
    check_text(json.dumps(normal, ensure_ascii=False, default=str), place)
    return normal


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Removes the nulls that Arrow puts into a struct for the keys that only other rows have."""
    # Arrow gives a map as a list of pairs.
    if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):
        value = dict(value)
    if isinstance(value, dict):
        return {key: without_nulls(inner, keep) for key, inner in value.items() if inner is not None or key in keep}
    return [without_nulls(inner, keep) for inner in value] if isinstance(value, list) else value


def _pair(row: dict[str, Any], place: str) -> list[Any]:
    """Returns the messages of a row that has a question and an answer, each as a text or as messages."""
    first, second, *_ = conversation_columns(list(row))
    question, answer = row[first], row[second]
    if isinstance(question, list):  # only the completion is trained on
        messages = [message | {"weight": 0} for message in normalise_messages(question, place)]
    else:
        parts = [question, *(row.get(name) for name in ("input", "context") if name != first)]
        text = "\n\n".join(_cell(part, place) for part in parts if part not in (None, ""))
        if not text.strip():  # an answer to nothing is skipped like a question without one
            return []
        history = [text for pair in _parsed(row.get("history") or [], list, "history", place) for text in _two(pair)]
        messages = [
            said if isinstance(said, dict) else {"role": ("user", "assistant")[index % 2], "content": said}
            for index, said in enumerate([*history, text])
        ]
        messages[-1]["role"] = "user"
    if not isinstance(answer, list):
        reasoning = {key: row[key] for key in REASONING_KEYS if isinstance(row.get(key), str)}
        answer = [{"role": "assistant", "content": _cell(answer, place), **reasoning}]
    # TRL's unpaired preferences mark a rejected answer so.
    rejected = {"weight": 0} if row.get("label") is False else {}
    return [*messages, *(message | rejected for message in normalise_messages(answer, place))]


def _two(pair: Any) -> list[Any]:
    return pair if isinstance(pair, list) else [pair]


def _cell(value: Any, place: str) -> str:
    """Returns a question or an answer as text. Spreadsheets store one that looks like a number as a number."""
    if value is None or value != value:  # NaN is pandas' null
        return ""
    if type(value) not in (str, int, float):
        raise DataError(f"{place}: expected a text, found {repr(value)[:60]}. Store it as a string.")
    return str(value)


def _normalise(raw: dict[str, Any], place: str) -> list[Message]:
    """Returns one message, after the tool results that Anthropic's style puts inside it."""
    message = {key: value for key, value in raw.items() if value is not None and value == value}  # NaN is a null too.
    speaker = message.pop("role", None) or message.pop("from", None)
    has_content = raw.keys() & {"content", "value", "text", "tool_calls", "function_call", "refusal", *REASONING_KEYS}
    if not isinstance(speaker, str) or not (has_content or raw.keys() <= {"role", "from", *WEIGHT_KEYS}):
        raise DataError(
            f"{place}: the message {repr(raw)[:60]} needs a role and a content. "
            'Store each as {"role": "user", "content": "..."}, and call the model\'s role "assistant".'
        )
    speaker = speaker.strip().lower()
    role = ROLES.get(speaker, speaker)
    content = _take(message, ("content", "value", "text", "refusal"), "")
    calls = _two(_parsed(_take(message, ("tool_calls", "function_call"), []), list | dict, "tool_calls", place))
    reasoning = _take(message, REASONING_KEYS, "")
    if speaker == "function_call":
        content, calls = "", _two(_parsed(content, list | dict, "a function_call", place))

    results: list[Message] = []
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        parts, content = content, ""
        for part in parts:
            match {"text": part} if isinstance(part, str) else without_nulls(part, keep=("input",)):
                case {"text": str(text), **rest} if rest.get("type", "text") in TEXT_PARTS:
                    content += text
                case {"type": "refusal", "refusal": str(text)}:
                    content += text
                case {"type": "thinking", "thinking": str(text)} | {
                    "type": "thinking" | "reasoning",
                    "text": str(text),
                }:
                    reasoning += text
                case {"type": "tool_use"}:
                    calls = [*calls, {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")}]
                case {"type": "tool_result"}:
                    result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content")}
                    results += _normalise(result, place)
                case _:
                    raise DataError(f"{place}: the part {repr(part)[:60]} is not text. Remove it from the message.")
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise DataError(f"{place}: the message {repr(raw)[:60]} has content that is not text. Store it as a string.")

    weights = [message.pop(key) for key in WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1, "0", "1") for weight in weights):
        raise DataError(f"{place}: a message has the weight {weights[0]!r}. Set it to 1, or to 0 to not train on it.")
    extras = {"reasoning_content": reasoning, "tool_calls": [_tool_call(call, place) for call in calls]}
    message = {"role": role, "content": content, **message, **{key: value for key, value in extras.items() if value}}
    if not all(map(int, weights)):
        message["weight"] = 0
    return results if results and not content else [*results, message]


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("type"), str) and bool(item.keys() & {"text", "image_url"})


def _take(message: Message, keys: tuple[str, ...], default: Any) -> Any:
    """Removes keys that are names for one thing, and returns the first value that is not empty."""
    values = [message.pop(key) for key in keys if key in message]
    return next((value for value in values if value not in ("", [])), default)


def _tool_call(raw: Any, place: str) -> dict[str, Any]:
    call = {key: value for key, value in _parsed(raw, dict, "a tool call", place).items() if value is not None}
    function = _parsed(call.get("function", call), dict, "a tool call", place)
    if not isinstance(name := function.get("name"), str) or not name or not name.isprintable():
        raise DataError(f"{place}: the tool call {repr(raw)[:60]} has no valid name. Give it that of its function.")
    arguments = _parsed(
        function.get("arguments") or function.get("parameters") or {}, dict, f"{name}'s arguments", place
    )
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    return {"parameters" if key == "input_schema" else key: value for key, value in function.items()}


def _parsed(value: Any, kind: Any, what: str, place: str) -> Any:
    """Returns a list or a dictionary, which may be stored as a string of JSON."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        wanted = "list" if kind is list else "object"
        raise DataError(f"{place}: expected a JSON {wanted} as {what}, found {repr(value)[:60]}. Repair or remove it.")
    return parsed
