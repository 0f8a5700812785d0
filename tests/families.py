"""The overrides of a small model for each kind of mixer."""

MODELS = {
    "hgrn": ["model=hgrn_tiny"],
    "tnn": ["model=tnn_tiny", "data.reset_documents=false"],
    "tnl": ["model=tnl_tiny"],
    "qkvu": ["model=qkvu_tiny"],
    "ling": ["model=ling_tiny"],
    "llama": ["model=llama_tiny"],
    "selective": ["model=selective_tiny"],
    "hybrid": ["model.mixers=[linear,softmax]"],
    "delta": ["model=delta_tiny", "model.state_key_heads=1", "model.state_value_size=16"],
    "kda": ["model=kda_tiny", "model.state_value_size=16"],
    "mla": ["model=kda_hybrid_tiny", "model.mixers=[mla]"],
    "mamba2": ["model=mamba2_tiny"],
    "gla": ["model=gla_tiny"],
    "mamba": ["model=mamba_tiny"],
    "griffin": ["model=griffin_tiny", "model.mixers=[softmax,rglru]", "model.window=40"],
    "s5": ["model=s5_tiny"],
    "rwkv": ["model=rwkv_tiny"],
    "windowed": [
        "model=windowed_tiny",
        "model.mixers=[linear,softmax]",
        "model.window=40",
        "model.rotary_fraction=0.5",
    ],
    "sparse": [
        "model=sparse_tiny",
        "model.mixers=[linear,sparse]",
        "model.sparse_window=16",
        "model.sparse_picks=4",
    ],
    "values": [
        "model=windowed_tiny",
        "model.mixers=[linear,softmax]",
        "model.window=40",
        "model.value_embeddings=true",
    ],
}
# One layer each of five mixers, for the tests that are too slow to take them one by one.
RECURRENCES = ["model=gla_tiny", "model.mixers=[gla,mamba,rglru,s5,rwkv]", "model.num_hidden_layers=5"]
