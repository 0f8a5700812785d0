"""Generates the synthetic tasks of RULER (Hsieh et al., 2024, arXiv 2404.06654), with no download.

The tasks' definitions, settings and prompts are RULER's, by NVIDIA under the Apache 2.0 licence.
docs/guides/evaluation.md lists where these differ. Each task grows with a `size`, in a unit of its own.
"""

import math
import re
import string
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
SENTENCE_END = re.compile(r"[.!?]\s|\n")
ADJECTIVES = (
    "ancient", "bitter", "brave", "brisk", "calm", "clever", "damp", "eager", "faint", "fierce", "gentle", "giant",
    "hollow", "humble", "idle", "jolly", "keen", "lively", "lonely", "mellow", "narrow", "noble", "pale", "plain",
    "proud", "quiet", "rapid", "rough", "rustic", "shallow", "silent", "slender", "solemn", "steep", "tame", "tender",
    "vast", "vivid", "weary", "wild",
)  # fmt: skip
NOUNS = (
    "anchor", "badger", "barrel", "beacon", "bridge", "candle", "canyon", "castle", "cellar", "chimney", "compass",
    "cradle", "falcon", "feather", "garden", "glacier", "hammer", "helmet", "island", "kettle", "ladder", "lantern",
    "meadow", "mirror", "orchard", "otter", "pebble", "pillow", "quarry", "ribbon", "saddle", "shovel", "spider",
    "temple", "thistle", "tunnel", "valley", "violin", "wagon", "walnut",
)  # fmt: skip
SYLLABLES = [consonant + vowel for consonant in "bcdfghjklmnprstvwz" for vowel in "aeiou"]
ZETA_OF_2 = math.pi**2 / 6


class Problem(NamedTuple):
    prompt: str  # It ends with the first words of the answer, so that a base model can continue it.
    answers: list[str]


class Setting(NamedTuple):
    length: int  # of the prompt and its answer, in tokens
    essay: str  # the real text that hides needles


class Task(NamedTuple):
    build: Callable[[Random, int, Setting], Problem]
    new_tokens: int  # The model may write this many.
    smallest: int = 1  # Below this size the task would have no clear answer.


def _needles(
    generator: Random,
    size: int,
    setting: Setting,
    haystack: str = "essay",
    key_kind: str = "word",
    value_kind: str = "number",
    keys: int = 1,
    values: int = 1,
    queries: int = 1,
) -> Problem:
    """Hides `values` needles for each of `keys` keys, and asks for those of `queries` keys."""

    def needle(key: str, value: str) -> str:
        return f"One of the special magic {value_kind}s for {key} is: {value}."

    hidden: dict[str, list[str]] = {}
    while len(hidden) < keys:
        hidden[_draw(generator, key_kind)] = [_draw(generator, value_kind) for _ in range(values)]
    asked = generator.sample(list(hidden), queries)
    needles = [needle(key, value) for key, own in hidden.items() for value in own]
    generator.shuffle(needles)
    depths = sorted(generator.random() for _ in needles)
    if haystack == "essay":
        context = _among_sentences(setting.essay[:size], needles, depths)
    elif haystack == "noise":
        context = _among_lines([NOISE] * size, needles, depths)
    else:
        others = (key for key in iter(partial(_draw, generator, key_kind), None) if key not in hidden)
        context = _among_lines(
            [needle(next(others), _draw(generator, value_kind)) for _ in range(size)], needles, depths
        )

    answers = [value for key in asked for value in hidden[key]]
    query = asked[0] if queries == 1 else f"{', '.join(asked[:-1])}, and {asked[-1]}"
    some, kind, are, every = (
        ("A", value_kind, "is", "") if len(answers) == 1 else ("Some", f"{value_kind}s", "are", " all")
    )
    prompt = (
        f"{some} special magic {kind} {are} hidden within the following text. Make sure to memorize it. "
        f"I will quiz you about the {kind} afterwards.\n{context}\n"
        f"What {are}{every} the special magic {kind} for {query} mentioned in the provided text? "
        f"The special magic {kind} for {query} mentioned in the provided text {are}"
    )
    return Problem(prompt, answers)


def _variable_tracking(generator: Random, size: int, _: Setting) -> Problem:
    """Hides a chain of four hops in `size` lines of noise, after a solved example."""

    def chain(lines: int, letters: int) -> Problem:
        names = _distinct_strings(generator, 5, string.ascii_uppercase, letters)
        value = generator.randrange(10_000, 100_000)
        sources = [str(value), *(f"VAR {name}" for name in names)]
        assignments = [f"VAR {name} = {source}" for name, source in zip(names, sources)]
        context = _among_lines([NOISE] * lines, assignments, sorted(generator.random() for _ in names))
        prompt = (
            f"Memorize and track the chain(s) of variable assignment hidden in the following text.\n\n{context}\n"
            f"Question: Find all variables that are assigned the value {value} in the text above. Answer: According "
            f"to the chain(s) of variable assignment in the text above, 5 variables are assigned the value {value}, "
            "they are:"
        )
        return Problem(prompt, names)

    example, problem = chain(5, letters=3), chain(size, letters=5)
    return problem._replace(prompt=f"{example.prompt} {' '.join(example.answers)}\n\n{problem.prompt}")


def _common_words(generator: Random, size: int, setting: Setting) -> Problem:
    """Lists ten common words among `size` rare ones, after a solved example."""

    def listing(rare: int, common_repeats: int, rare_repeats: int) -> Problem:
        syllables = 3 if rare < len(SYLLABLES) ** 3 // 2 else 4
        words = _distinct_strings(generator, 10 + rare, SYLLABLES, syllables)
        listed = words[:10] * common_repeats + words[10:] * rare_repeats
        generator.shuffle(listed)
        prompt = (
            "Below is a numbered list of words. In these words, some appear more often than others. Memorize the ones "
            f"that appear most often.\n{_numbered(listed)}\nQuestion: What are the 10 most common words in the above "
            "list? Answer: The top 10 words that appear most often in the list are:"
        )
        return Problem(prompt, words[:10])

    is_short = setting.length < 4096
    example, problem = (
        (listing(10, 3, 1), listing(size, 6, 1)) if is_short else (listing(30, 10, 3), listing(size, 30, 3))
    )
    return problem._replace(prompt=f"{example.prompt} {_numbered(example.answers)}\n{problem.prompt}")


def _frequent_words(generator: Random, size: int, _: Setting) -> Problem:
    """Lists about `size` coded words, whose counts fall with the square of their rank. The first rank is noise."""
    words = ["...", *_distinct_strings(generator, math.isqrt(size), string.ascii_lowercase, 6)]
    listed = [word for rank, word in enumerate(words, start=1) for _ in range(int(size / rank**2 / ZETA_OF_2))]
    generator.shuffle(listed)
    prompt = (
        "Read the following coded text and track the frequency of each coded word. Find the three most frequently "
        f"appeared coded words. {' '.join(listed)}\nQuestion: Do not provide any explanation. Please ignore the dots "
        "'....'. What are the three most frequently appeared words in the above coded text? Answer: According to the "
        "coded text above, the three most frequently appeared words are:"
    )
    return Problem(prompt, words[1:4])


TASKS = {
    "niah_single_1": Task(partial(_needles, haystack="noise"), 128),
    "niah_single_2": Task(_needles, 128),
    "niah_single_3": Task(partial(_needles, value_kind="uuid"), 128),
    "niah_multikey_1": Task(partial(_needles, keys=4), 128),
    "niah_multikey_2": Task(partial(_needles, haystack="needles"), 128),
    "niah_multikey_3": Task(partial(_needles, haystack="needles", key_kind="uuid", value_kind="uuid"), 128),
    "niah_multivalue": Task(partial(_needles, values=4), 128),
    "niah_multiquery": Task(partial(_needles, keys=4, queries=4), 128),
    "vt": Task(_variable_tracking, 30),
    "cwe": Task(_common_words, 120),
    "fwe": Task(_frequent_words, 50, smallest=80),
}


def _draw(generator: Random, kind: str) -> str:
    if kind == "word":
        return f"{generator.choice(ADJECTIVES)}-{generator.choice(NOUNS)}"
    if kind == "number":
        return str(generator.randrange(10**6, 10**7))
    return str(uuid.UUID(int=generator.getrandbits(128), version=4))


def _distinct_strings(generator: Random, count: int, parts: Sequence[str], length: int) -> list[str]:
    strings: dict[str, None] = {}
    while len(strings) < count:
        strings["".join(generator.choices(parts, k=length))] = None
    return list(strings)


def _among_lines(lines: list[str], needles: list[str], depths: list[float]) -> str:
    """Inserts needles as lines of their own, in order, at these ascending depths."""
    places = [int(depth * (len(lines) + 1)) for depth in depths]
    for place, needle in reversed(list(zip(places, needles))):
        lines.insert(place, needle)
    return "\n".join(lines)


def _among_sentences(text: str, needles: list[str], depths: list[float]) -> str:
    """Inserts each needle after the sentence or the line that holds its depth, if that ends within the text."""
    places = [int(depth * len(text)) for depth in depths]
    ends = sorted(match.end() if (match := SENTENCE_END.search(text, place)) else place for place in places)
    for end, needle in reversed(list(zip(ends, needles))):
        text = f"{text[:end]}{needle} {text[end:]}"
    return text


def _numbered(words: list[str]) -> str:
    return " ".join(f"{number}. {word}" for number, word in enumerate(words, start=1))
