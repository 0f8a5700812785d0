"""The Jinja templates that tnl supplies or changes. Exports include them, so every engine prompts as training did."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

DATE = datetime(2024, 7, 26)  # the date that Llama 3's templates give when they have no clock
CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

# This goes before a template that has no syntax for tools. It writes them into the text of ordinary messages.
TOOLS_AS_TEXT = r"""{%- if tools or messages | selectattr('tool_calls') | list or messages | selectattr('role', 'eq', 'tool') | list %}
  {%- set plain = namespace(messages=[], role='', text='', after_result=false) %}
  {%- for message in messages %}
    {%- set plain.role = 'user' if message.role == 'tool' else message.role %}
    {%- set plain.text = message.content or '' %}
    {%- if message.role == 'tool' %}
      {%- set plain.text = '<tool_response>\n' + plain.text + '\n</tool_response>' %}
    {%- endif %}
    {%- if tools and loop.first %}
      {%- set plain.text = '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>\n\n' + plain.text %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
      {%- set function = call.function or call %}
      {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
      {%- set plain.text = plain.text + ('\n' if plain.text else '') + '<tool_call>\n{"name": '
          + function.name | tojson + ', "arguments": ' + arguments + '}\n</tool_call>' %}
    {%- endfor %}
    {%- if plain.after_result and plain.role == 'user' %}
      {%- set plain.text = plain.messages[-1].content + '\n' + plain.text %}
      {%- set plain.messages = plain.messages[:-1] %}
    {%- endif %}
    {%- set turn = {'role': plain.role, 'content': plain.text} %}
    {%- if message.reasoning_content %}
      {%- set turn = dict(turn, reasoning_content=message.reasoning_content) %}
    {%- endif %}
    {%- set plain.messages = plain.messages + [turn] %}
    {%- set plain.after_result = message.role == 'tool' %}
  {%- endfor %}
  {%- set messages = plain.messages %}
  {%- set tools = none %}
{%- endif %}
"""  # noqa: E501

# This is for a tokenizer that has no template. It needs no token but end-of-text, so any model can learn it.
PLAIN_TEMPLATE = TOOLS_AS_TEXT + (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# `tnl tokenizer` gives its tokenizers this template, and these special tokens for it.
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML_TEMPLATE = TOOLS_AS_TEXT + (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def with_fixed_date(source: str) -> str:
    """Replaces each call to the clock with `DATE`, so that a prompt is the same on every day."""
    return CLOCK.sub(lambda call: call[1] + DATE.strftime(call[2]) + call[1], source)


def change_templates(tokenizer: Any, change: Callable[[str], str]) -> None:
    """Applies a change to the tokenizer's template, or to each of its named ones."""
    own = tokenizer.chat_template
    tokenizer.chat_template = {name: change(one) for name, one in own.items()} if isinstance(own, dict) else change(own)
