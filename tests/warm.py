"""What the server of `ranks.py` does once, and each rank would otherwise do anew: slow imports, and first calls."""

import gc
import importlib.util
import os
import tempfile

LIBRARIES = (
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "pytest",
    "rich._emoji_codes",
    "tnl.training.huggingface.export",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
)


def warm_up():
    import composing
    import remote_code
    from runs import small_config
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from tnl.model.registry import built_in, find_mixer
    from tnl.training.planning.memory import peak_gib

    composing.speed_up()
    remote_code.speed_up()
    with tempfile.TemporaryDirectory() as folder:
        remote_code.search_our_files(folder)
    for name in LIBRARIES:
        importlib.import_module(name)
    for name in built_in("mixers"):
        find_mixer(name)
    if importlib.util.find_spec("triton"):
        importlib.import_module("interpreter").speed_up()
    get_checkpoint_conversion_mapping("llama")  # The first call builds a table of all models.
    for preset in ("optimizer=muon", "model=llama_tiny"):
        small_config("text", "run", preset)
    config = small_config("text", "run", "model.vocab_size=384", "train.precision=fp32", "train.micro_batch_size=8")
    peak_gib(config.model, config.train, config.parallel, ranks=1)


os.fsync = os.fstat  # as in conftest.py
gc.disable()
warm_up()
gc.freeze()  # DeepSpeed collects garbage many times a run, and need not search the libraries for it
gc.set_threshold(20_000)
gc.enable()
