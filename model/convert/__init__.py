"""Converts models to and from other libraries' layouts, and generates the standalone code of an export.

`links.py` maps tensors between two layouts. `llama.py`, `qwen.py`, `granite.py` and `transnormer.py` use it to describe
one model each. `foreign.py` has what Qwen3.5 and Granite share, and `native.py` chooses the class for `format=native`.
`kimi.py` and `ling3.py` describe the two layouts of KDA, with what they share in `kda.py`.
`lightning.py` describes Ling 2.6, and `as_ling.py` rewrites a TransNormerLLM-style model to fit it.
`standalone.py` writes the code that any other export carries.
"""
