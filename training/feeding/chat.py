"""Checks the settings of a run on conversations, and finds the streams that pack them."""

import logging

from ...common.errors import ConfigError
from ...configs.schema import Config
from ...data.sampling.packing import PackedStream
from ...data.sampling.recall import RecallStream
from .feed import Feed

log = logging.getLogger(__name__)


def check_feed(config: Config, feed: Feed) -> None:
    train = config.train
    is_sliced = config.parallel.sequence > 1 or (train.segment_len or train.seq_len) < train.seq_len
    if feed.has_masks and train.precision == "fp8" and is_sliced:
        raise ConfigError(
            "FP8 scales a slice's gradients by those of its own targets, and with this data a slice may have none. "
            "Set train.precision=bf16, or leave out train.segment_len and parallel.sequence."
        )
    if feed.has_chat and not config.data.reset_documents:
        raise ConfigError("Packed conversations would see each other. Set data.reset_documents=true.")
    if feed.has_chat and train.length_warmup:
        raise ConfigError("Conversations are packed for one length. Set train.length_warmup=[].")
    for corpus in feed.corpora.values():
        if corpus.chat and "stop_ids" not in corpus.chat:
            log.warning("%s has an earlier release's targets. For a new run, prepare it again.", corpus.path)


def packed_sources(feed: Feed) -> dict[str, PackedStream]:
    streams = {} if isinstance(feed.stream, RecallStream) else feed.stream.streams
    return {name: stream for name, stream in streams.items() if isinstance(stream, PackedStream)}
