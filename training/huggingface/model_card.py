"""Collects the facts of a run, and writes the model card that states them."""

import json
from importlib import metadata
from pathlib import Path
from typing import Any

from ...artifacts.checkpoint.folder import Manifest
from ...artifacts.run_files import METRICS, TOKENIZER, read_metrics
from ...common.markdown import escape, table
from ...configs.schema import optimizer_name
from ...data.origins.packages import SCHEME
from ...data.tokenizer import Encoder
from ...model.architecture import Architecture
from ...model.configuration import stated_options
from ...model.convert.llama import is_llama
from ...model.convert.native import of_config
from ...model.modeling import TnlForCausalLM
from ...model.stack import mixers_of

CARD = """\
---
library_name: {library}
pipeline_tag: text-generation
tags:
- {tag}
---

# {name}

{kind} with {parameters:,} parameters{active}, {made} with tnl {version}.
{use}

{usage}
{rows}"""
IN_TRANSFORMERS = """\
```python
from transformers import pipeline

generate = pipeline("text-generation", {literal}{trust})  # this folder, or its name on the hub
print(generate({prompt}, max_new_tokens=50)[0]["generated_text"])
```
{code}"""
IN_VLLM = """\
```python
from vllm import LLM

llm = LLM({literal}{options})  # this folder, or its name on the hub
print(llm.{method}({prompt})[0].outputs[0].text)
```
"""
NOT_IN_TRANSFORMERS = "\ntransformers has no class for this model.\n"
AS_BASE = {
    "use": "It is a base model: it continues text, and has had no instruction or safety tuning.",
    "method": "generate",
    "prompt": '"Once upon a time"',
}
AS_CHAT = {
    "use": "It was tuned on conversations, and answers in its tokenizer's chat template.",
    "method": "chat",
    "prompt": '[{"role": "user", "content": "Hello!"}]',
}
CODE = """
The code in this folder needs only torch and transformers. It runs Triton kernels on an NVIDIA GPU from Ampere on, and
PyTorch elsewhere.
"""


def run_facts(run: Path, manifest: Manifest, model: TnlForCausalLM) -> dict[str, Any]:
    config = manifest.config
    metrics = read_metrics(run) if (run / METRICS).is_file() else []
    line = next((line for line in metrics if line["step"] == manifest.step), {})
    at_step = {name: value for name, value in line.items() if isinstance(value, int | float)}
    return {
        "tnl": next((package.version for package in metadata.distributions(name="tnl")), "(not installed)"),
        "step": manifest.step,
        "tokens": manifest.tokens,
        "parameters": model.num_parameters(),
        **({"active_parameters": model.active_parameters()} if model.config.experts else {}),
        "loss": at_step.get("loss"),
        "val_loss": at_step.get("val_loss"),
        "data": _data_name(config["data"]),
        "tokenizer": _tokenizer_name(run, config),
        "init_from": _public_name(config["run"]["init_from"]),
        "branch_from": _public_name(config["run"]["branch_from"]),
        "branch_step": config["run"]["branch_step"],
        "ranks": manifest.ranks,
        "train": {name: config["train"][name] for name in ("steps", "seq_len", "batch_size", "precision")},
        **{name: _without_private_paths(config[name]) for name in ("objective", "optimizer", "callbacks")},
        "schedule": config["schedule"],
        "seed": config["run"]["seed"],
        "model": stated_options(model.config.architecture),
    }


def _without_private_paths(section: dict[str, Any]) -> dict[str, Any]:
    options = {name: _public_name(x) if isinstance(x, str) else x for name, x in section["options"].items()}
    return section | {"options": options}


def model_card(name: str, facts: dict[str, Any], own_code: bool, config: dict[str, Any] | None = None) -> str:
    """Returns the card of an export whose `config.json` holds `config`."""
    model, train = facts["model"], facts["train"]
    rows = {
        "Shape": f"{model['num_hidden_layers']} layers ({', '.join(model['mixers'])}), width {model['hidden_size']:,}, "
        f"{model['num_attention_heads']} heads, vocabulary {model['vocab_size']:,}",
        "Weights": facts["dtype"],
        "Class": not own_code and facts.get("class"),
        "Started from": _start(facts),
        "Mean of the steps": ", ".join(map(str, facts.get("averaged", []))),
        "Data": facts["data"],
        "Tokenizer": facts["tokenizer"],
        "Trained on": f"{facts['tokens']:,} tokens: step {facts['step']:,} of {train['steps']:,}",
        "Batch": f"{train['batch_size']:,} sequences of {train['seq_len']:,} tokens, in {train['precision']}",
        "Objective": facts["objective"]["kind"] != "next_token" and facts["objective"]["kind"],
        "Optimizer": optimizer_name(facts["optimizer"]["kind"]),
        "Learning rate": f"{facts['optimizer']['lr']:.3g} at its peak, {facts['schedule']['kind']} schedule",
        "Training loss": facts["loss"] and f"{facts['loss']:.4f}",
        "Validation loss": facts["val_loss"] and f"{facts['val_loss']:.4f}",
    }
    architecture = Architecture(**model)
    tag, kind = ("llama", "A LLaMA language model") if is_llama(architecture) else _family(architecture)
    wording = AS_CHAT if facts.get("chat") else AS_BASE
    foreign = of_config(config or {})
    options = foreign.vllm_options(config or {}) if foreign else {}
    needs_engine = foreign is not None and not foreign.is_in_transformers
    usage = IN_VLLM + NOT_IN_TRANSFORMERS if needs_engine else IN_TRANSFORMERS + f"\n{IN_VLLM}" * bool(options)
    usage = usage.format(
        **wording,
        literal=_quoted(name),
        trust=", trust_remote_code=True" if own_code else "",
        code=CODE if own_code else "",
        options="".join(f", {key}={json.dumps(value)}" for key, value in options.items()),
    )
    return CARD.format(
        library="vllm" if needs_engine else "transformers",
        use=wording["use"],
        usage=usage,
        name=escape(name),
        tag=_quoted(tag),
        kind=escape(kind),
        parameters=facts["parameters"],
        active=f", of which {facts['active_parameters']:,} are active" if "active_parameters" in facts else "",
        made=f"converted from {escape(facts['conversion']['teacher'])}" if "conversion" in facts else "pretrained",
        version=facts["tnl"],
        rows=table(["", ""], [row for row in rows.items() if row[1]], text_columns=2),
    )


def _start(facts: dict[str, Any]) -> str:
    if conversion := facts.get("conversion"):
        return (
            f"{conversion['teacher']}, with {conversion['tokens']:,} tokens in all. The rows below are of the last run"
        )
    if facts.get("branch_from"):
        return f"step {facts['branch_step']:,} of the run {facts['branch_from']}"
    return facts["init_from"] or "random weights"


def _quoted(text: str) -> str:
    """Quotes a string on one line, so that Python and YAML both read it back as `text`."""
    return json.dumps(text, ensure_ascii=False)


def _family(architecture: Architecture) -> tuple[str, str]:
    """Returns the model card's tag, and its name for the model's family."""
    mixers = mixers_of(architecture)
    tag = next((mixer.card_tag for mixer in mixers.values() if mixer.card_tag), next(iter(mixers)))
    title = next((mixer.card_title for mixer in mixers.values() if mixer.card_title), None)
    return tag, title or f"A language model of {' and '.join(mixers)} layers"


def _data_name(data: dict[str, Any]) -> str:
    if pairs := data["recall_pairs"]:
        return f"synthetic associative recall of {pairs:,} pairs"
    sources = list((data["sources"] or {"all": data}).values())
    names = [_public_name(source["path"]) or "Python's standard library" for source in sources]
    if len(names) == 1:
        return names[0]
    total = sum(source["weight"] for source in sources)
    return ", ".join(f"{name} ({source['weight'] / total:.0%})" for name, source in zip(names, sources))


def _tokenizer_name(run: Path, config: dict[str, Any]) -> str:
    if Encoder(str((run / TOKENIZER).absolute())).fingerprint == Encoder("bytes").fingerprint:
        return "bytes"
    if config["data"]["recall_pairs"]:
        return "a word for each key and value"
    if config["run"]["init_from"] or config["run"]["branch_from"]:
        return "that of the model it started from"
    return _public_name(config["data"]["tokenizer"]) or "that of the prepared corpus"


def _public_name(source: str | None) -> str | None:
    """Cuts an absolute path to its last part, because an export may be published."""
    if source and source.startswith(SCHEME):
        return "installed Python packages"
    return Path(source).name if source and source.startswith(("/", "~")) else source
