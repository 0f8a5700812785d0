"""The models: a stack of blocks, each a token mixer and a feed-forward layer."""
