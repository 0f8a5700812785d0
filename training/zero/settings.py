"""Our settings in DeepSpeed's words."""

from typing import Any

from ...configs.schema import Optimizer, Parallel, Train
from .limits import GATHERED_VALUES, accumulates_locally, has_plain_optimizer

GPU_BUCKET, CPU_BUCKET = 50_000_000, 1_000_000  # gradient values in one of DeepSpeed's own reductions
OWN_LINEAR = {"memory_efficient_linear": False}  # it would replace `F.linear` in the whole process. See regathering.py
SHARDED_BUILD = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **OWN_LINEAR}}


def deepspeed_settings(train: Train, optimizer: Optimizer, parallel: Parallel, on_gpu: bool) -> dict[str, Any]:
    stage = parallel.zero_stage
    bf16 = train.precision != "fp32"
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "managed_gradient_accumulation": False,  # a step is as many backward passes as we run
        "gradient_clipping": 0.0 if has_plain_optimizer(stage, train.precision) else optimizer.clip,
        "bf16": {"enabled": bf16, "immediate_grad_update": not accumulates_locally(stage, train.precision)},
        "zero_allow_untested_optimizer": True,  # our Muon
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": parallel.overlap_communication,
            "reduce_bucket_size": GPU_BUCKET if on_gpu else CPU_BUCKET,
            "leaf_module": {"classes": ["Block"]},  # ZeRO-3 gathers a block's weights at once
            "stage3_max_live_parameters": GATHERED_VALUES,
            "stage3_max_reuse_distance": GATHERED_VALUES,
            **OWN_LINEAR,
        },
        "timers": {"throughput": {"enabled": False}},  # it would synchronise the device
    }
    if bf16:
        communication_dtype = parallel.gradient_precision
        settings |= {
            "communication_data_type": communication_dtype,
            "seq_parallel_communication_data_type": communication_dtype,
        }
    if bf16 and stage > 0:  # or gradients would add up in bf16. Stage 0 refuses this key
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    return settings
