# 20M parameters with the GPT-2 tokenizer, two thirds of them in the embedding.
hidden_size: 256
num_hidden_layers: 8
num_attention_heads: 2
intermediate_size: 704
