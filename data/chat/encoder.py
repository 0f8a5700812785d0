"""Turns a conversation into training sequences, in which each answer follows exactly its own generation prompt."""

import copy
import logging
import re
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ...common.paths import user_path
from ..errors import DataError
from ..formats.conversations import Conversation
from ..formats.text_files import read_text
from ..store.shards import CHAT_DTYPE, TARGET
from ..tokenizer import Encoder
from .answers import Answers, Turn, split_thought
from .sources import PLAIN_TEMPLATE, change_templates, with_fixed_date
from .template import ANSWER, QUESTION, Template, example_call, prompt_ids, template_source, uses_tools

log = logging.getLogger(__name__)

RULE = 2  # Increase this when the same input gives other targets, so that no cached corpus is reused.
# Corpora store this prompt's ids for the export to check, so it never changes.
PROBE = Conversation(
    [
        {"role": "user", "content": "Is ice cold?"},
        {"role": "assistant", "content": "Yes, it is."},
        {"role": "user", "content": "Why?"},
    ],
    "three short messages",
)


def probe_ids(tokenizer: Any) -> list[int]:
    """Returns the ids that a tokenizer's template gives as the prompt for a fixed conversation, on a fixed date."""
    tokenizer = copy.copy(tokenizer)
    change_templates(tokenizer, with_fixed_date)
    return prompt_ids(tokenizer, PROBE)


class ChatEncoder:
    """Gives the encoder's tokenizer the template in the file `template`, or else its own, or else `PLAIN_TEMPLATE`."""

    def __init__(self, encoder: Encoder, template: str | None = None) -> None:
        if encoder.backend is None:
            raise DataError(f"Conversations need a tokenizer.json, which {encoder.name!r} lacks. Use another.")
        self._tokenizer = tokenizer = encoder.tokenizer
        published = tokenizer.chat_template
        self._name = f"The chat template {template}" if template else f"The chat template of {encoder.name}"
        if template is not None or published is None:
            tokenizer.chat_template = PLAIN_TEMPLATE if template is None else _read_template(template)
        if template is None and published is None:
            log.warning("%r has no chat template, so it gets tnl's. chat_template names another.", encoder.name)
        change_templates(tokenizer, with_fixed_date)
        self._is_own_template = template is None and published is not None
        self.template: str = template_source(tokenizer, PROBE)

        self._backend = Tokenizer.from_str(encoder.backend.to_str())  # this copy finds the template's special tokens
        added = [token for token in self._backend.get_added_tokens_decoder().values() if token.content.strip()]
        spellings = sorted((token.content for token in added), key=len, reverse=True)
        self._tokens = re.compile("|".join(map(re.escape, spellings)))
        # The text before one of these tokens is tokenised independently of the text from it on.
        self._borders = {
            token.content for token in added if not (token.lstrip or token.normalized or token.single_word)
        }
        self._answers: dict[str, Answers] = {}
        self._warned: set[str] = set()

        self._stop_ids: list[int] = []
        self._tools_as_text = False
        self.encode(Conversation([QUESTION, ANSWER], "a question and its answer"))
        if self._answers[self.template].template.has_tool_syntax:
            self.encode(Conversation([QUESTION, *example_call("tool")], "a tool call"))
        self._probe = self._prompt_of(PROBE)

    def recipe(self) -> dict[str, Any]:
        """Returns the settings that determine the ids, apart from the vocabulary and the default template."""
        tokenizer = self._tokenizer
        special = sorted(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        return {"rule": RULE, "templates": tokenizer.chat_template, "special": special, "tokens": tokens}

    def facts(self) -> dict[str, Any]:
        """Returns the facts so far that an export needs. docs/reference/formats.md describes the keys."""
        return {
            "end_of_turn_id": self._stop_ids[0],
            "stop_ids": [self._stop_ids[0], *sorted(self._stop_ids[1:])],
            "own_template": self._is_own_template,
            "tools_as_text": self._tools_as_text,
            "probe_ids": self._probe,
        }

    def add_facts(self, facts: dict[str, Any]) -> None:
        """Takes in the `facts` of conversations that another process encoded."""
        self._stop_ids = list(dict.fromkeys([*self._stop_ids, *facts["stop_ids"]]))
        self._tools_as_text |= facts["tools_as_text"]

    def encode(self, conversation: Conversation) -> list[np.ndarray]:
        """Returns a conversation's sequences, with `TARGET` set in its answers' ids. Each ends with a target.

        An answer extends the sequence before it if its prompt starts with that sequence. Otherwise, as when the
        template drops earlier reasoning, it gets a new one.
        """
        answers = self._answers_for(conversation)
        if uses_tools(conversation) and not answers.template.has_tool_syntax:
            self._tools_as_text = True
            self._warn(
                "has no syntax for tools, so they are written as text in <tool_call> and like tags", conversation
            )
        conversation, escape = answers.template.fit(conversation)
        sequences: list[np.ndarray] = []
        prompt, borders = "", [(0, 0, 0)]  # where a border token starts and ends, and the number of ids before it
        ids = np.empty(0, CHAT_DTYPE)
        for turn in answers.turns(conversation):
            prompt = prompt[: turn.kept] + turn.added
            while borders[-1][1] > turn.kept:
                borders.pop()
            start, _, count = borders[-1]
            ids = ids[:count]
            if found := [token for token in self._tokens.finditer(prompt, start) if token[0] in self._borders]:
                ids = np.concatenate([ids, self._ids(prompt[start : found[-1].start()], escape)])
                start = found[-1].start()
                borders.append((start, found[-1].end(), len(ids)))
            context = np.concatenate([ids, self._ids(prompt[start:], escape)])
            answer_ids = self._continuation(prompt[start:], turn.answer, escape)
            if sequences and np.array_equal(sequences[-1] & ~np.uint32(TARGET), context[: len(sequences[-1])]):
                earlier = sequences.pop()
                context[: len(earlier)] = earlier
            sequences.append(np.concatenate([context, answer_ids | np.uint32(TARGET)]))
            if (stop := int(answer_ids[-1])) not in self._stop_ids:
                self._stop_ids.append(stop)
            self._check_complete(turn, conversation)
        return sequences

    def _answers_for(self, conversation: Conversation) -> Answers:
        source = template_source(self._tokenizer, conversation)
        if source not in self._answers:
            self._answers[source] = Answers(Template(self._tokenizer, source, self._name), self._tokens)
        return self._answers[source]

    def _prompt_of(self, conversation: Conversation) -> list[int]:
        template = self._answers_for(conversation).template
        conversation, escape = template.fit(conversation)
        return self._ids(template.render(conversation.messages, conversation, generation_prompt=True), escape).tolist()

    def _ids(self, text: str, escape: str) -> np.ndarray:
        pieces = (self._backend.encode(piece, add_special_tokens=False).ids for piece in text.split(escape))
        return np.array([token for piece in pieces for token in piece], CHAT_DTYPE)

    def _continuation(self, prompt: str, answer: str, escape: str) -> np.ndarray:
        """Returns an answer's ids, none of which spans the end of the prompt that the model has already read.

        An answer is tokenised after some other text, because SentencePiece adds a space to the start of a text.
        """
        for before in (prompt, "0", "\n", self._tokenizer.eos_token):
            head, both = self._ids(before, escape), self._ids(before + answer, escape)
            if np.array_equal(both[: len(head)], head):
                break
        return both[len(head) :]

    def _check_complete(self, turn: Turn, conversation: Conversation) -> None:
        thought, bare = split_thought(turn.message)
        for call in bare.get("tool_calls", ()):
            if call["function"]["name"] not in turn.answer:
                raise DataError(
                    f"{self._name} leaves out the call to {call['function']['name']} in {conversation.place}. "
                    "Set chat_template to another."
                )
        if thought.strip() not in turn.answer:
            self._warn(
                "gives the model no place to reason, so reasoning is not trained on. If it has a thinking mode, turn "
                'that on in a column chat_template_kwargs, as with {"enable_thinking": true}',
                conversation,
            )

    def _warn(self, text: str, conversation: Conversation) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s %s. The first case is %s.", self._name, text, conversation.place)


def _read_template(name: str) -> str:
    path = user_path(name, "chat_template")
    if not path.is_file():
        raise DataError(f"There is no file {path.absolute()}. Set chat_template to a file with a Jinja template.")
    return read_text(path)
