"""Each kind of weight starts as large, and moves as fast, as the config says."""

import pytest
from ranks import run_ranks
from runs import build, weights


def first_weights_and_moves(text, *overrides):
    """Without decay or epsilon, AdamW's first step moves each value by its rate."""
    plain = ["optimizer.weight_decay=0", "optimizer.eps=1e-20", "model=windowed_tiny", "model.mixers=[linear,softmax]"]
    engine, loader, _ = build(text, *plain, "model.tie_word_embeddings=false", *overrides)
    before = weights(engine)
    engine.step(loader.batches(1, 0), 0.01)
    return before, {name: float((x - before[name]).abs().max()) for name, x in weights(engine).items()}


@pytest.mark.parametrize("stage", [1, 3])
def test_the_embedding_the_matrices_and_the_rest_have_their_own_settings(text, stage):
    rates = ["optimizer.embedding_lr_ratio=3", "optimizer.vector_lr_ratio=0.5", f"parallel.zero_stage={stage}"]
    sizes = ["model.embedding_std=0.004", "model.output_std=0.1", "model.value_embeddings=true"]
    first, moves = run_ranks(2, first_weights_and_moves, text, *rates, *sizes)[0]
    for name, move in moves.items():
        is_embedding = name.endswith(("embed_tokens.weight", "lm_head.weight", "value_embedding.weight"))
        is_matrix = name.endswith(".weight") and not is_embedding
        assert move == pytest.approx(0.03 if is_embedding else 0.01 if is_matrix else 0.005, rel=1e-3), name
        if name.endswith(".weight"):
            is_last = name.endswith((".out.weight", "mlp.down.weight"))
            is_outer = is_embedding and ".layers." not in name
            assert first[name].std() == pytest.approx(0.004 if is_outer else 0.1 if is_last else 0.02, rel=0.15)
