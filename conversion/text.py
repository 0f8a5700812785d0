"""Mixes what the teacher writes into a run's data, and samples the data for the stages that are no run."""

from dataclasses import replace
from pathlib import Path

from ..common.errors import ConfigError
from ..configs.schema import RETRIEVAL, Config, Data, Source
from ..data.sampling.stream import Batch
from ..model.layout import lay_out
from ..training.feeding.text import open_text, sources_of
from ..training.huggingface.stored_model import StoredModel
from ..training.objectives.teacher_inputs import TeacherInputs
from ..training.start.branch import open_dataset
from .options import WRITTEN

DOCUMENTS, CONVERSATIONS = "documents", "conversations"  # The teacher writes each kind into a folder of that name.
COLUMNS = {DOCUMENTS: "text", CONVERSATIONS: "messages"}
CHAT_SOURCE = "teacher_chat"
SAMPLE_TOKENS = 32_768


def with_written_text(data: Data, folder: Path, chat_share: float) -> Data:
    """Points each `teacher:` source at the documents in a folder, and gives the conversations there their share."""
    if not data.path and not data.sources:
        raise ConfigError(f"Name the text with data.path, or have the teacher write it with data.path={WRITTEN}")
    sources = dict(data.sources or sources_of(data))
    if not chat_share and all(source.path != WRITTEN for source in sources.values()):
        return data
    for name, source in sources.items():
        if source.path == WRITTEN:
            sources[name] = Source(str(folder / DOCUMENTS), source.weight, COLUMNS[DOCUMENTS])
    if chat_share:
        weight = sum(source.weight for source in sources.values()) * chat_share / (1 - chat_share)
        sources[CHAT_SOURCE] = Source(str(folder / CONVERSATIONS), weight, COLUMNS[CONVERSATIONS])
    return _with_sources(data, sources)


def takes_conversations(config: Config) -> bool:
    """Tells whether a run's other settings allow packed conversations."""
    train = config.train
    has_facts = any(source.path == RETRIEVAL for source in config.data.sources.values())
    is_sliced_fp8 = train.precision == "fp8" and (config.parallel.sequence > 1 or train.segment_len)
    return config.data.reset_documents and not (has_facts or is_sliced_fp8 or train.length_mix or train.length_warmup)


def written_shares(data: Data, folder: Path) -> dict[str, float]:
    """Returns the share of a run's tokens that each kind of the teacher's text has."""
    total = sum(source.weight for source in data.sources.values())
    return {
        kind: sum(weights) / total
        for kind in COLUMNS
        if (weights := [source.weight for source in data.sources.values() if source.path == str(folder / kind)])
    }


def without_written_text(data: Data, folder: Path) -> Data | None:
    """Returns the data that exists before the teacher has written any, if there is some."""
    if not written_shares(data, folder):
        return data
    own = {name: source for name, source in sources_of(data).items() if Path(source.path or "").parent != folder}
    return _with_sources(data, own) if own else None


def sample(config: Config, teacher: StoredModel) -> Batch:
    """Returns the first rows that a run trains on, as its teacher reads them. They come from many documents."""
    train = config.train
    rows = min(max(1, SAMPLE_TOKENS // train.seq_len), train.steps * train.batch_size)
    dataset = open_dataset(config, open_text(config.data, validating=False).mixture, None)
    batch = dataset.rows.batch(0, rows, train.seq_len)
    layout, _ = lay_out(batch.input_ids, None, batch.cu_seqlens, offsets=None)
    return batch._replace(input_ids=TeacherInputs(teacher, config.data)(batch.input_ids, layout))


def _with_sources(data: Data, sources: dict[str, Source]) -> Data:
    return replace(data, path=None, subset=None, split=Data().split, max_tokens=None, sources=sources)
