# 126M parameters with the GPT-2 tokenizer.
hidden_size: 768
num_hidden_layers: 12
num_attention_heads: 6
intermediate_size: 2048
