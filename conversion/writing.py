"""Has the teacher write text to train on: documents, and conversations in which it also plays the user."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..common.errors import RunError
from ..common.files import write_text
from ..data.errors import DataError
from ..data.formats.conversations import Conversation, Message
from ..data.formats.records import Ids
from ..data.tokenizer import END_OF_TEXT
from ..inference.chat import chat_prompt
from ..inference.engine import Engine
from ..inference.loading import load_checked
from ..inference.prompts import read_prompts
from ..inference.requests import Completion, Sampling
from ..training.huggingface.pretrained import document_start
from .text import COLUMNS, DOCUMENTS

PART_TOKENS = 2**20  # A file has about this many, and a conversion that is killed loses at most one file on each rank.
LONGEST = 1024  # tokens of a document or a conversation
QUESTION_SHARE = 0.25  # of a conversation, at most
TEMPLATE_ROOM = 8  # tokens that a template may add after an answer
BATCHES_AT_ONCE = 8  # Texts end at different times, so the decoder stays full only if it has more than a batch.
MARK = "MARKofTHEquestion"


class Part(NamedTuple):
    """One file of the teacher's text. Its number is the seed, so any rank may write it."""

    path: Path
    number: int
    tokens: int


def parts_of(folder: Path, tokens: Mapping[str, float]) -> list[Part]:
    """Divides the tokens of each kind of text into files."""
    parts = []
    for kind, total in tokens.items():
        count = math.ceil(total / PART_TOKENS)
        parts += [Part(folder / kind / f"{n:05}.jsonl", n, math.ceil(total / count)) for n in range(count)]
    return parts


def read_questions(name: str) -> list[list[Message]]:
    """Reads a file of prompts as the messages that precede each answer."""
    prompts = read_prompts(name, text_column=None)
    if any(isinstance(prompt, Ids) for prompt in prompts):
        raise DataError(f"prompts={name} holds token ids. Give the questions as text or as messages.")
    return [x.messages if isinstance(x, Conversation) else [{"role": "user", "content": x}] for x in prompts]


class Writer:
    """Samples from the teacher at a temperature of 1, so that the text is as varied as its own distribution.

    Args:
        seq_len: the shortest sequence length of the runs, in which each conversation must fit.
        questions: the conversations to answer. Without them, the teacher continues the template where the user's
            message would be, as in Magpie (arXiv 2406.08464).
    """

    def __init__(
        self,
        teacher: str,
        device: torch.device,
        batch_size: int,
        seq_len: int,
        seed: int,
        questions: Sequence[list[Message]] | None,
    ) -> None:
        model, self._tokenizer, *_ = load_checked(
            teacher, None, "bf16" if device.type == "cuda" else "fp32", str(device)
        )
        self._length = seq_len if questions else min(seq_len, LONGEST)
        self._batch_size, self._seed, self._questions = batch_size, seed, questions
        self._engine = Engine(model, self._tokenizer, batch_size, self._length)
        # A model that was tuned to chat may name its template's tokens as BOS and EOS, and not those of documents.
        self._start = self._tokenizer.get_vocab().get(END_OF_TEXT, document_start(model, self._tokenizer))
        self._stops = [self._tokenizer.convert_ids_to_tokens(self._start)]

    def write(self, part: Part) -> None:
        """Writes a file whole or not at all. It has at least two texts, so that a run can hold one out."""
        kind = part.path.parent.name
        generator = random.Random(f"{self._seed} {kind} {part.number}")
        write = self._documents if kind == DOCUMENTS else self._conversations
        lines: list[str] = []
        tokens = tried = 0
        while tokens < part.tokens or len(lines) < 2:
            each = tokens / len(lines) if lines else self._length
            count = min(max(math.ceil((part.tokens - tokens) / each), 2), BATCHES_AT_ONCE * self._batch_size)
            for value, size in write(count, generator):
                lines.append(json.dumps({COLUMNS[kind]: value}) + "\n")
                tokens += size
            tried += count
            if tried > 64 + 20 * len(lines):
                raise RunError(
                    f"Only {len(lines)} of the teacher's {tried} {kind} have text and fit in {self._length:,} tokens. "
                    "Raise train.seq_len, or name text of your own with data.path and chat_share=0."
                )
        write_text(part.path, "".join(lines))

    def _documents(self, count: int, generator: random.Random) -> Iterator[tuple[str, int]]:
        for completion in self._complete([[self._start]] * count, LONGEST, generator):
            if completion.text.strip():
                yield completion.text, len(completion.tokens)

    def _conversations(self, count: int, generator: random.Random) -> Iterator[tuple[list[Message], int]]:
        if self._questions:
            questions = generator.choices(self._questions, k=count)
        else:
            asked = self._complete([self._opening] * count, int(QUESTION_SHARE * self._length), generator)
            questions = [[{"role": "user", "content": x.text.strip()}] for x in asked if x.text.strip()]
        prompts = [chat_prompt(self._tokenizer, messages) for messages in questions]
        fitting = [(messages, ids) for messages, ids in zip(questions, prompts) if self._room(ids) > 0]
        answers = self._complete([ids for _, ids in fitting], LONGEST, generator)
        for (messages, ids), answer in zip(fitting, answers):
            if text := answer.text.strip():
                yield [*messages, {"role": "assistant", "content": text}], len(ids) + len(answer.tokens)

    @cached_property
    def _opening(self) -> list[int]:
        """The template's ids up to where the user's first message begins."""
        text = self._tokenizer.apply_chat_template([{"role": "user", "content": MARK}], tokenize=False)
        opening = text.partition(MARK)[0].rstrip(" ")  # A space belongs to the next word's token.
        return self._tokenizer.encode(opening, add_special_tokens=False, split_special_tokens=False) or [self._start]

    def _room(self, prompt: list[int]) -> int:
        return self._length - TEMPLATE_ROOM - len(prompt)

    def _complete(self, prompts: list[list[int]], most: int, generator: random.Random) -> list[Completion]:
        def job(prompt: list[int]) -> Any:
            new = min(most, self._room(prompt))
            return self._engine.job(
                prompt, Sampling(new, temperature=1.0, seed=generator.getrandbits(62), stop=self._stops)
            )

        return list(self._engine.run(job(prompt) for prompt in prompts if self._room(prompt) > 0))
