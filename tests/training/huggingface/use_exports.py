"""Uses exports as someone would who has only torch and transformers, and saves what came out.

usage: use_exports.py INPUT_IDS RESULTS EXPORT...
"""

import gc
import sys

gc.disable()  # It would spend seconds on searching the libraries.
for package in (
    "tnl",
    "triton",
    "deepspeed",
    "datasets",
    "accelerate",
    "peft",
    "hydra",
    "omegaconf",
    "wandb",
    "scipy",
    "sklearn",
):
    sys.modules[package] = None  # importing it now fails

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402

input_ids, results = torch.load(sys.argv[1]), []
for name in sys.argv[3:]:
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    generate = pipeline("text-generation", name, trust_remote_code=True, device="cpu")
    text = generate("state é", max_new_tokens=8, do_sample=False)[0]["generated_text"]
    results.append((type(model).__name__, model(input_ids).logits.detach(), tokenizer("state é").input_ids, text))
torch.save(results, sys.argv[2])
gc.freeze()  # as it would at exit
