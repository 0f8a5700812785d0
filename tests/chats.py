"""Conversations, and a tokenizer with a template of the usual kind."""

import itertools
import json
import random
import re

from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast

from tnl.data.store.shards import TARGET
from tnl.data.tokenizer import load_tokenizer

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content | trim + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
ANSWERS = {"sky": "blue", "grass": "green as ever", "snow": "white", "coal": "black, and it stays black"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks out", "parameters": PARAMETERS}}]


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def write_chats(path, conversations=None):
    """By default 200 of one or two questions about `ANSWERS`."""
    generator = random.Random(0)
    asked = (generator.sample(list(ANSWERS.items()), generator.randint(1, 2)) for _ in range(200))
    conversations = conversations or [turns(*sum(pairs, ())) for pairs in asked]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return path


def write_chat_tokenizer(folder):
    trained = ByteLevelBPETokenizer()
    special = ["</s>", "<|im_start|>", "<|im_end|>"]
    words = ["user\nassistant\nsystem\n", *ANSWERS, *ANSWERS.values()]
    trained.train_from_iterator(words * 2, 320, special_tokens=special, show_progress=False)
    backend = Tokenizer.from_str(trained.to_str())
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=CHATML).save_pretrained(folder)
    return str(folder)


def write_tokenizer_for(template, folder):
    """A tokenizer of bytes that has this template, and a special token for each marker in it."""
    markers = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜\s]+｜>|</?(?:think|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(re.findall(markers, template))), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def prompts_and_answers(corpus):
    """The ids before each run of targets, and those of the run."""
    for document in corpus.documents():
        read = []
        for is_target, run in itertools.groupby(document.tolist(), lambda x: x >= TARGET):
            run = [x % TARGET for x in run]
            if is_target:
                yield list(read), run
            read += run


def answer_texts(corpus, tokenizer):
    return [tokenizer.decode(answer) for _, answer in prompts_and_answers(corpus)]
