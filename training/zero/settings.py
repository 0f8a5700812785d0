"""Translates our config into DeepSpeed's."""

from typing import Any

from ...configs.schema import Optimizer, Parallel, Train
from .limits import GATHERED_VALUES, accumulates_locally, has_plain_optimizer

GPU_BUCKET, CPU_BUCKET = 50_000_000, 1_000_000  # DeepSpeed's own reductions use buckets of this many elements.
# DeepSpeed's linear would replace `F.linear` in the whole process. regathering.py does its job instead.
OWN_LINEAR = {"memory_efficient_linear": False}
SHARDED_BUILD = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **OWN_LINEAR}}


def deepspeed_settings(train: Train, optimizer: Optimizer, parallel: Parallel, on_gpu: bool) -> dict[str, Any]:
    stage = parallel.zero_stage
    bf16 = train.precision != "fp32"
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "managed_gradient_accumulation": False,  # We decide how many backward passes make a step.
        "gradient_clipping": 0.0 if has_plain_optimizer(stage, train.precision) else optimizer.clip,
        "bf16": {"enabled": bf16, "immediate_grad_update": not accumulates_locally(stage, train.precision)},
        "zero_allow_untested_optimizer": True,  # DeepSpeed knows neither our Muon nor a plug-in.
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": parallel.overlap_communication,
            "reduce_bucket_size": GPU_BUCKET if on_gpu else CPU_BUCKET,
            "leaf_module": {"classes": ["Block"]},  # ZeRO-3 gathers a block's weights at once.
            "stage3_max_live_parameters": GATHERED_VALUES,
            "stage3_max_reuse_distance": GATHERED_VALUES,
            **OWN_LINEAR,
        },
        "timers": {"throughput": {"enabled": False}},  # This timer would synchronise the GPU.
    }
    if bf16:
        settings["communication_data_type"] = parallel.gradient_precision
        settings["seq_parallel_communication_data_type"] = parallel.gradient_precision
    if bf16 and stage > 0:  # Gradients would otherwise accumulate in bf16. Stage 0 refuses this key.
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    return settings
