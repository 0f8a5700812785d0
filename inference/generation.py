"""`tnl generate`: one prompt, a file of them, or a conversation in the terminal."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from ..common.errors import ConfigError
from ..common.options import LARGEST_INTEGER
from ..common.paths import user_path
from ..common.progress import progress_bar
from ..data.formats.conversations import Conversation, Message
from ..data.formats.records import Ids, Record
from ..training.huggingface.pretrained import Pretrained, check_context
from .chat import chat_prompt, check_template, transient_tokens
from .generators import generator_for
from .loading import check_token, load_checked
from .models import is_recurrent
from .options import GenerateOptions
from .prompts import read_prompts
from .requests import Sampling

CONVERSATION_CACHE_BYTES = 2**30
CONVERSATION_LENGTH = 8192  # tokens that a KV cache has room for, unless the model names a longer context

Request = tuple[list[int], Sampling]
_show = partial(print, end="", flush=True)


def generate(options: GenerateOptions) -> None:
    if "" in options.stop:
        raise ConfigError("stop lists an empty string. Remove it.")
    if options.prompts is not None:
        complete_file(options.prompts, options)
    elif options.out is not None:
        raise ConfigError("out takes the completions of a file of prompts. Add prompts=FILE, or leave it out.")
    elif options.chat and not options.prompt:
        converse(options)
    else:
        print_continuation(options)


def print_continuation(options: GenerateOptions) -> None:
    """Prints the prompt as it was typed, unless it is a message, and then the text as it comes."""
    loaded = load_checked(options.model, options.step, options.dtype, options.device)
    ids, sampling = _request(options.prompt, loaded, options)
    generator = generator_for(loaded.model, loaded.tokenizer, 1, len(ids) + options.max_new_tokens, options.beams)
    _show("" if options.chat else options.prompt)
    generator.write(generator.job(ids, sampling), _show)
    print()


def complete_file(name: str, options: GenerateOptions) -> None:
    """Writes a line of JSON for each prompt, in their order and as they come."""
    if options.prompt:
        raise ConfigError("Both prompt and prompts are set. Leave out one.")
    out = None if options.out is None else user_path(options.out, "out")
    if out is not None and out.is_file() and not options.overwrite:
        raise ConfigError(f"{out} exists. Set another out, or overwrite=true.")
    prompts = read_prompts(name, options.text_column)
    loaded = load_checked(options.model, options.step, options.dtype, options.device)
    requests = [_request(prompt, loaded, options, number) for number, prompt in enumerate(prompts)]
    batch_size = min(options.batch_size, len(requests))
    longest = max(len(ids) for ids, _ in requests) + options.max_new_tokens
    generator = generator_for(loaded.model, loaded.tokenizer, batch_size, longest, options.beams)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
    output = nullcontext(sys.stdout) if out is None else out.open("w", encoding="utf-8")
    with output as file, progress_bar("prompts", hidden=file.isatty()) as progress:
        completions = generator.run(generator.job(*request) for request in requests)
        for prompt, completion in zip(progress.track(prompts), completions):
            line = _as_field(prompt) | {
                "completion": completion.text,
                "finish_reason": completion.finish_reason,
                "prompt_tokens": len(completion.prompt),
                "completion_tokens": len(completion.tokens),
            }
            print(json.dumps(line, ensure_ascii=out is None), file=file, flush=True)


def converse(options: GenerateOptions) -> None:
    """Answers each line of standard input as the user's next message."""
    loaded = load_checked(options.model, options.step, options.dtype, options.device)
    model, tokenizer = loaded.model, loaded.tokenizer
    check_template(tokenizer)
    room = max(CONVERSATION_LENGTH, getattr(model.config, "max_position_embeddings", 0))
    max_length = None if is_recurrent(model) else room
    generator = generator_for(model, tokenizer, 1, max_length, options.beams, CONVERSATION_CACHE_BYTES)
    messages: list[Message] = []
    for turn, line in enumerate(_typed_lines()):
        messages.append({"role": "user", "content": line})
        job = generator.job(*_request(Conversation(messages, "The conversation"), loaded, options, turn))
        job.transient_tokens = transient_tokens(tokenizer, tokenizer.chat_template)
        generator.write(job, _show)
        messages.append({"role": "assistant", "content": job.completion.text})
        print()


def _typed_lines() -> Iterator[str]:
    """Yields the lines that are not blank, up to the end of the input, which is Ctrl-D in a terminal."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _request(prompt: Record, loaded: Pretrained, options: GenerateOptions, number: int = 0) -> Request:
    """Tokenises a prompt. Each of several prompts gets a seed of its own, by its number."""
    tokenizer = loaded.tokenizer
    if isinstance(prompt, Ids):
        ids = prompt.values.tolist()
    elif isinstance(prompt, Conversation):
        ids = chat_prompt(tokenizer, prompt.messages, prompt.tools, prompt.options)
    elif options.chat:
        ids = chat_prompt(tokenizer, [{"role": "user", "content": prompt}])
    else:
        ids = tokenizer.encode(prompt, verbose=False)
    ids = ids or [tokenizer.eos_token_id]
    if not isinstance(prompt, Ids):
        check_token(loaded, options.model, max(ids))
    check_context(loaded.model, len(ids) + options.max_new_tokens, "max_new_tokens")
    shared = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "stop")
    seed = None if options.seed is None else (options.seed + number) % (LARGEST_INTEGER + 1)
    return ids, Sampling(seed=seed, **{name: getattr(options, name) for name in shared})


def _as_field(prompt: Record) -> dict[str, Any]:
    if isinstance(prompt, Conversation):
        return {"messages": prompt.messages}
    return {"input_ids": prompt.values.tolist()} if isinstance(prompt, Ids) else {"prompt": prompt}
