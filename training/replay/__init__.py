"""`tnl batch`: reads the batch of a past step again, and replays its loss."""

from dataclasses import dataclass

from ...common.options import NOT_NEGATIVE, POSITIVE, REQUIRED, option


@dataclass
class BatchOptions:
    """Shows the text that a step of a run trained on, with each passage's source and document."""

    run: str = option(REQUIRED, "a run folder")
    step: int = option(REQUIRED, "a step that the run has taken", POSITIVE)
    replay: bool = option(False, "add each passage's loss, on the last weights that were kept before the step")
    characters: int = option(200, "how much of each passage to show; 0 shows all", NOT_NEGATIVE)
    device: str = option("auto", "such as cpu or cuda:1; by default a GPU if there is one")
