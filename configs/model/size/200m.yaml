# 209M parameters with the GPT-2 tokenizer.
hidden_size: 1024
num_hidden_layers: 12
num_attention_heads: 8
intermediate_size: 2816
