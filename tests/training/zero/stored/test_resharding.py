"""Another number of ranks gets every weight and moment of a checkpoint, as DeepSpeed's own readers see them."""

import pytest
from helpers import worst_error
from ranks import run_ranks
from runs import build, train, weights

from tnl.training.saving import checkpoint_files, checkpoints


def restored_state(text, run, *overrides):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    fresh, _, _ = build(text, *overrides)
    saved = checkpoint_files.read_manifest(checkpoint_files.folder_of(run, 3))
    engine = checkpoints.restore(run, saved, fresh.config, fresh.world)
    state = {(name, "as used"): x for name, x in weights(engine).items()}
    for name, x in engine.model.named_parameters():
        state[name] = safe_get_full_fp32_param(x)
        is_muons = "layers" in name and "norm" not in name
        for key in ["momentum_buffer"] if is_muons else ["exp_avg", "exp_avg_sq"]:
            state[name, key] = safe_get_full_optimizer_state(x, key)
    return state, {int(x["step"]) for x in engine.zero.optimizer.state.values() if "step" in x}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_another_number_of_ranks_gets_the_same_weights_and_moments(text, tmp_path, stage):
    settings = ["optimizer=muon", "model.norm=rms", "train.precision=bf16", "train.batch_size=6"]
    settings.append(f"parallel.zero_stage={stage}")
    run_ranks(2, train, text, tmp_path, *settings, "run.stop_at_step=3")
    (expected, _), *others = (run_ranks(ranks, restored_state, text, tmp_path, *settings)[-1] for ranks in (2, 1, 3))
    assert all(x.any() for x in expected.values())
    assert [(worst_error(actual, expected), steps) for actual, steps in others] == [(0, {3}), (0, {3})]
