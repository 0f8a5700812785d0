"""Imports DeepSpeed, quickly and quietly."""

import logging
import os
import warnings
from typing import Any

import torch


def start_deepspeed(device: torch.device) -> Any:
    """Imports and returns `deepspeed`, attached to the default process group, which must already exist."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)  # DeepSpeed reads this when it is imported.
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # DeepSpeed calls collectives that torch has deprecated.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # We use none of its C++ ops. Probing them takes seconds, and on a CPU it would compile one for a minute.
    # This switch is private, and setting it does no harm to a release that lacks it.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(dist_init_required=False)
    return deepspeed
