# Multi-query associative recall in its usual setting, instead of text. A sequence needs 4 tokens for each pair.
recall_pairs: 64
