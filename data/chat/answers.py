"""Finds what a model must write for an answer: the text that follows its generation prompt, through its stop token."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..errors import DataError
from ..formats.conversations import REASONING_KEYS, Conversation, Message
from .template import ANSWER, MARK, QUESTION, Template, example_call

EXAMPLE = Conversation([QUESTION], "a question and its answer")
INLINE_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
MIN_SKIPPED = 8  # Leaving fewer messages out of a prompt saves less than its second rendering costs.


class Turn(NamedTuple):
    """An answer, and its prompt as a change to the prompt of the turn before."""

    kept: int  # how many characters at the start of the previous prompt stay
    added: str
    answer: str
    message: Message


class Answers:
    """The answers of conversations under one template. `tokens` matches the tokens that could end one."""

    def __init__(self, template: Template, tokens: re.Pattern) -> None:
        self.template = template
        self._tokens = tokens
        render = template.render
        prompt = render([QUESTION], EXAMPLE, generation_prompt=True)
        _, found, closing = render([QUESTION, ANSWER], EXAMPLE).partition(MARK)
        if not found or QUESTION["content"] not in prompt:
            raise DataError(f"{template.name} leaves out the messages' content. Set chat_template to another.")
        if re.search(r"strftime_now\s*\(", template.source):
            raise DataError(f"{template.name} reads the clock. Give strftime_now a literal format, or remove it.")

        in_history = render([QUESTION, ANSWER, QUESTION], EXAMPLE).partition(MARK)[2]
        ends = list(tokens.finditer(closing))
        self._is_closed = bool(ends)
        self._excess = ""  # what the template writes after the stop token of a conversation's last answer
        self._next_header = {False: self._opening_token(closing, in_history), True: ""}
        if ends:
            # Phi adds end-of-text after the last turn's end, and some templates always add a generation prompt.
            shared = [end for end in ends if in_history.startswith(closing[: end.end()])]
            stop = ends[0] if prompt.endswith(closing) else (shared or ends)[-1]
            self._excess = closing[stop.end() :]
        elif self._next_header[False]:
            self._next_header[True] = self._result_header() or self._next_header[False]

    def turns(self, conversation: Conversation) -> list[Turn]:
        """Returns a turn for each answer to train on, in a conversation that `Template.fit` returned.

        Rendering every prompt whole takes quadratic time. So a long conversation's prompts are updated from renderings
        of its start and its latest messages, which is valid if that arrives at the true last prompt.
        """
        messages = conversation.messages
        trained = [index for index, message in enumerate(messages) if index and _is_trained(message)]
        if trained and trained[-1] > 2 * MIN_SKIPPED:
            with suppress(DataError):  # the whole prompts show whether the conversation is at fault
                turns, prompt = self._turns(conversation, trained, abridge=True)
                [last], whole = self._turns(conversation, trained[-1:], abridge=False)
                if (prompt, turns[-1].answer) == (whole, last.answer):
                    return turns
        return self._turns(conversation, trained, abridge=False)[0]

    def _turns(self, conversation: Conversation, trained: list[int], abridge: bool) -> tuple[list[Turn], str]:
        """Returns the turns of the answers at these indices, and the last one's prompt."""
        messages = conversation.messages
        roles = [message["role"] for message in messages]
        head = next((i for i in range(1, len(roles)) if roles[i - 1 : i + 1] == ["user", "assistant"]), len(roles))
        turns: list[Turn] = []
        prompt = ""
        for previous, index in zip([0, *trained], trained):
            history, before = messages[:index], prompt
            if abridge and (start := _first_affected(roles, previous, index)) >= head + MIN_SKIPPED:
                history = messages[:head] + messages[start:index]
                before = self.template.render(messages[:head] + messages[start:previous], conversation, True)
            after = self.template.render(history, conversation, generation_prompt=True)
            shared = common_length(before, after)
            kept = len(prompt) - (len(before) - shared)
            if not prompt.endswith(before[shared:]):
                raise DataError(f"{self.template.name} renders {conversation.place} differently when it is abridged.")
            prompt = prompt[:kept] + after[shared:]
            text = self._through_stop(self._following(after, history, messages[index], conversation), messages[index])
            turns.append(Turn(kept, after[shared:], text, messages[index]))
        return turns, prompt

    def _following(self, prompt: str, history: list[Message], message: Message, conversation: Conversation) -> str:
        """Returns what the template writes for an answer after `prompt`, the generation prompt of `history`."""
        render = self.template.render
        is_thinking = _opens_thought(prompt)

        def contexts() -> Iterator[tuple[list[Message], str]]:
            yield history, prompt
            # An answer may change how its history is written, as gpt-oss's final answer hides the analysis before it.
            short = render([QUESTION], conversation, generation_prompt=True)
            if _opens_thought(short) == is_thinking:
                yield [QUESTION], short

        # A generation prompt may open a thinking block that the message lacks, or close one that it has.
        thought, bare = split_thought(message)
        for form in (message, bare | dict.fromkeys(REASONING_KEYS, thought or MARK), bare):
            for messages, start in contexts():
                text = render([*messages, form], conversation)
                text = text.replace(MARK, "") if form.get("thinking") == MARK else text
                answer = text[len(start) :]
                opens_twice = is_thinking and answer.count("<think>") > (thought + bare["content"]).count("<think>")
                if text.startswith(start) and not (opens_twice and form is message):
                    return answer

        # The template writes a thinking block only in its generation prompt, and never in an answer.
        header = render([QUESTION, ANSWER], conversation).partition(MARK)[0]
        text = render([QUESTION, bare], conversation)
        if render([QUESTION], conversation, generation_prompt=True).startswith(header) and text.startswith(header):
            return (f"{thought}\n</think>\n\n" if is_thinking else "") + text[len(header) :]
        raise DataError(
            f"{self.template.name} writes an answer in {conversation.place} that does not continue its own generation "
            "prompt, so no model could learn it. Set chat_template to another."
        )

    def _through_stop(self, text: str, message: Message) -> str:
        """Returns the answer through its stop token, which is end-of-text if the template has none."""
        if not self._is_closed:  # GLM's models stop by writing the token that opens the next message
            return text + (self._next_header["tool_calls" in message] or self.template.tokenizer.eos_token)
        text = text.removesuffix(self._excess).rstrip()
        return text if self.stop_token(text) else text + self.template.tokenizer.eos_token

    def stop_token(self, answer: str) -> str | None:
        """Returns the token that an answer ends with, if it is one that can stop generation."""
        found = list(self._tokens.finditer(answer))
        return found[-1][0] if found and found[-1].end() == len(answer) else None

    def _result_header(self) -> str:
        call, _ = self.template.fit(EXAMPLE._replace(messages=[QUESTION, *example_call("tool")]))
        closing, in_history = (self.template.render(call.messages[:n], call).rpartition(MARK)[2] for n in (2, 3))
        return self._opening_token(closing, in_history)

    def _opening_token(self, closing: str, in_history: str) -> str:
        """Returns the token, with any white space before it, that follows a closed answer when another message does."""
        rest = in_history.removeprefix(closing)
        token = self._tokens.search(rest)
        return rest[: token.end()] if token and not rest[: token.start()].strip() else ""


def split_thought(message: Message) -> tuple[str, Message]:
    """Returns an answer's reasoning, from its own key or from its <think> tags, and the answer without it."""
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if "reasoning_content" not in message and (inline := INLINE_THOUGHT.match(message["content"])):
        return inline[1].strip(), bare | {"content": inline[2]}
    return message.get("reasoning_content", ""), bare


def common_length(a: str, b: str) -> int:
    """Returns the length of the common prefix of two texts."""
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda length: a[:length] != b[:length])


def _is_trained(message: Message) -> bool:
    says_something = message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and bool(says_something) and "weight" not in message


def _opens_thought(prompt: str) -> bool:
    return prompt[-100:].rstrip().endswith("<think>")


def _first_affected(roles: list[str], previous: int, index: int) -> int:
    """Returns the index of an answer before all messages whose text may change between two prompts.

    A user's message makes templates drop the reasoning of all answers since the user's last.
    """
    start = previous
    if "user" in roles[previous:index]:
        while start > 0 and roles[start] != "user":
            start -= 1
    start -= 1
    while start > 0 and roles[start] != "assistant":
        start -= 1
    return start
