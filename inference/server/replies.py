"""Writes completions as OpenAI's objects: whole, or as the chunks of a stream."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ..engine import NOT_FINITE
from ..job import Job
from ..requests import Completion, Score
from ..text import BROKEN, Detokenizer, Vocabulary
from .bodies import Body, CompletionBody
from .errors import Refusal
from .worker import Progress

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
FAILURES = {"not_finite": NOT_FINITE, "failed": "The engine failed, and the server's log says why. Try again."}

Json = dict[str, Any]


class Scored(NamedTuple):
    """A token as a reply shows it."""

    text: str
    utf8: bytes
    logprob: float | None  # a prompt's first token has none
    likeliest: Sequence["Scored"] = ()


class Reply:
    """Writes what is new in each choice since the last call, so a whole reply is a stream of one chunk."""

    ID: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # the `object` field of a whole reply, and that of a chunk

    def __init__(self, body: Body, jobs: list[Job], model: str, vocabulary: Vocabulary) -> None:
        self._body = body
        self._jobs = jobs
        self._vocabulary = vocabulary
        self._sent: dict[int, Progress] = {}
        self._head: Json = {
            "id": f"{self.ID}-{uuid.uuid4().hex}",
            "object": self.OBJECTS[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None

    def whole(self, ends: list[Progress]) -> Json:
        return self._head | {"choices": [self._choice(end) for end in sorted(ends)], "usage": self._usage()}

    def chunk(self, progress: Progress) -> Json:
        return self._head | {"choices": [self._choice(progress)]}

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def _choice(self, now: Progress) -> Json:
        if now.finish_reason in FAILURES:
            raise Refusal(500, FAILURES[now.finish_reason])
        job, earlier = self._jobs[now.choice], self._sent.get(now.choice)
        self._sent[now.choice] = now
        completion, before = job.completion, earlier or Progress(now.choice, 0, 0, None)
        new = slice(before.tokens, now.tokens)
        scored = None
        if job.sampling.logprobs is not None:
            scored = list(self._scored(completion.tokens[new], completion.pieces[new], completion.scores[new]))
        text = completion.text[before.characters : now.characters]
        content = self._content(now.choice, text, scored, is_first=earlier is None)
        return {"index": now.choice, **content, "finish_reason": now.finish_reason}

    def _content(self, choice: int, text: str, scored: list[Scored] | None, is_first: bool) -> Json:
        raise NotImplementedError

    def _scored(self, tokens: list[int], pieces: list[str], scores: list[Score]) -> Iterator[Scored]:
        for token, piece, score in zip(tokens, pieces, scores, strict=True):
            utf8 = self._vocabulary.partial_bytes(token) or piece.replace(BROKEN, "").encode()
            chosen = Scored(piece, utf8, max(score.logprob, LOWEST_LOGPROB))
            likeliest = [chosen if other == token else self._alternative(other, x) for other, x in score.likeliest]
            yield chosen._replace(likeliest=likeliest)

    def _alternative(self, token: int, logprob: float) -> Scored:
        """Describes an alternative token. A partial character is spelt as OpenAI spells it, such as `bytes:\\xe2`."""
        text = self._vocabulary.text_of(token)
        partial = self._vocabulary.partial_bytes(token) if BROKEN in text else None
        if partial is not None:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in partial)
        return Scored(text, partial or text.encode(), max(logprob, LOWEST_LOGPROB))

    def _usage(self) -> Json:
        """Counts the tokens. A prompt counts once, however many choices it has."""
        completions = [job.completion for job in self._jobs]
        prompts = completions[:: self._body.n]
        read = sum(len(completion.prompt) for completion in prompts)
        written = sum(len(completion.tokens) for completion in completions)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(completion.cached_tokens for completion in prompts)},
        }


class CompletionReply(Reply):
    ID = "cmpl"
    OBJECTS = ("text_completion", "text_completion")
    _body: CompletionBody

    def __init__(self, body: CompletionBody, jobs: list[Job], model: str, vocabulary: Vocabulary) -> None:
        super().__init__(body, jobs, model, vocabulary)
        self._offsets = [0] * len(jobs)  # where each choice's next token starts in its text

    def _content(self, choice: int, text: str, scored: list[Scored] | None, is_first: bool) -> Json:
        if is_first and self._body.echo:
            completion = self._jobs[choice].completion
            typed = self._body.prompts[choice // self._body.n]
            pieces = [] if isinstance(typed, str) and scored is None else self._prompt_pieces(completion)
            text = (typed if isinstance(typed, str) else "".join(pieces)) + text
            if scored is not None:
                later = self._scored(completion.prompt[1:], pieces[1:], completion.prompt_scores)
                scored = [Scored(pieces[0], b"", None), *later, *scored]
        if scored is None:
            return {"text": text, "logprobs": None}
        lengths = (len(token.text) for token in scored)
        *offsets, self._offsets[choice] = itertools.accumulate(lengths, initial=self._offsets[choice])
        logprobs = {
            "tokens": [token.text for token in scored],
            "token_logprobs": [token.logprob for token in scored],
            "top_logprobs": [_by_text(token) for token in scored],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_pieces(self, completion: Completion) -> list[str]:
        detokenizer = Detokenizer(self._vocabulary, with_special=True)
        pieces = [detokenizer.add(token) for token in completion.prompt]
        pieces[-1] += detokenizer.rest()
        return pieces


class ChatReply(Reply):
    ID = "chatcmpl"
    OBJECTS = ("chat.completion", "chat.completion.chunk")

    def _content(self, choice: int, text: str, scored: list[Scored] | None, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        entries = [_entry(token) | {"top_logprobs": list(map(_entry, token.likeliest))} for token in scored or []]
        logprobs = None if scored is None else {"content": entries}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}


def _by_text(token: Scored) -> Json | None:
    """Maps the texts of a token and its alternatives to log-probabilities. Of two equal texts, the likelier counts."""
    if token.logprob is None:
        return None
    logprobs: Json = {}
    for other in [*token.likeliest, token]:
        logprobs.setdefault(other.text, other.logprob)
    return logprobs


def _entry(token: Scored) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.utf8)}
