# A 10B-token sample of FineWeb-Edu, from the HuggingFace hub.
path: HuggingFaceFW/fineweb-edu
subset: sample-10BT
tokenizer: openai-community/gpt2
validation_fraction: 0.001
