"""The baselines that tnl is compared with: softmax attention with rotary embeddings, and Lightning Attention-1."""
