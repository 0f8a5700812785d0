"""What the server of `ranks.py` does once, and each rank would otherwise do anew: slow imports, and first calls."""

import gc
import importlib.util

from tnl.configs.load import compose
from tnl.training.planning.memory import meta_model

for name in (
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "pytest",
    "tnl.scripts.train",
    "tnl.training.huggingface.export",
    "tnl.training.loop",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
):
    importlib.import_module(name)
if importlib.util.find_spec("triton"):
    importlib.import_module("interpreter").speed_up()
meta_model(compose(["model=tnl_tiny", "model.vocab_size=384", "optimizer.lr=0.01", "run.dir='a'"], ranks=1).model)
gc.freeze()  # DeepSpeed collects garbage many times a run, and need not search the libraries for it
