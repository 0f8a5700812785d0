"""Converts a model to and from other libraries' layouts, and generates the standalone code of an export.

native.py                  which of transformers' classes a model is saved as
foreign.py, links.py       what such a class tells us, and how its tensors and ours are made from each other
qwen.py, granite.py        those for Gated DeltaNet and for Mamba-2
llama.py, transnormer.py   LLaMA, and the released TransNormerLLM
sources.py                 how one of our tensors is read from another layout
standalone.py              the code that an export carries
"""
