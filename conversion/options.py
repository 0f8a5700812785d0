"""Declares the options of `tnl convert`, apart from its code, so that its help need not import PyTorch."""

from dataclasses import dataclass

from ..common.options import BELOW_ONE, NOT_NEGATIVE, REQUIRED, between, one_of, option
from ..configs.catalogue import preset_names
from ..inference.options import BATCH, LENGTH

RUNS = ("align", "distill", "long")  # These stages are runs. Each name is also a prefix of keys, and a folder.
OF_REPORT = "eval."
WRITTEN = "teacher:"  # As a path, this names text that the teacher writes.
CHAT_SHARE = 0.2


@dataclass
class ConvertOptions:
    """Turns a transformer into a linear hybrid, and compares the two. The same command goes on where it stopped.

    Name the text with data.path, or have the teacher write it with data.path=teacher:. Any key of `tnl train` applies
    to all three runs, or to one after its name: align.optimizer.lr, distill.train.tokens, long.data.path. Keys of
    `tnl eval` choose the report's scores, as in eval.tasks=[arc_easy]. run.dir holds the stages, by default in
    OUT-conversion, and run.dry=true only describes them.
    """

    model: str = option(REQUIRED, "the teacher: a folder, a hub name or a run")
    out: str = option(REQUIRED, "a new or empty folder for the student's export")
    tokens: str = option("1B", "to train on in all three runs together, such as 300M")
    mixer: str = option("delta", "of the linear layers", one_of("delta", "kda", "lightning"))
    attention: str = option("full", "of the layers that stay softmax", one_of("full", "sparse"))
    softmax_share: float = option(0.25, "the largest share of the layers that stay softmax", BELOW_ONE)
    softmax_layers: list[int] | None = option(None, "name those layers, instead of measuring them", NOT_NEGATIVE)
    context: int | None = option(None, "the long run's length; by default the teacher's, up to 16,384", LENGTH)
    chat_share: float | None = option(
        None, f"of the text, in conversations that the teacher writes; by default {CHAT_SHARE} if it chats", BELOW_ONE
    )
    prompts: str | None = option(None, "a file of questions for those; by default the teacher invents them")
    written_epochs: float = option(3.0, "how often the runs together read what the teacher writes", between(1, 10_000))
    batch_size: int = option(128, "texts that the teacher writes at once on each rank", BATCH)
    format: str = option("tnl", "of the export; native saves a Qwen3's student as Qwen3.5", one_of("tnl", "native"))


def is_passed_on(word: str) -> bool:
    """Tells whether an argument is for the runs or the report, and so is no option of `ConvertOptions`."""
    key = word.partition("=")[0]
    return "=" in word and key != "model" and ("." in key or key in preset_names())
