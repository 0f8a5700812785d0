import pytest
import torch
import torch.nn.functional as F
from exports import exported, load_remote
from helpers import error
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments

TEXTS = ["A new text.", "Another, and rather longer, new text.", "More.", "Yet more of it."]


def direct_loss(model, rows):
    """Of each text alone, with no padding and no `labels`."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    with torch.no_grad():
        logits = torch.cat([model(x[None]).logits[0, :-1] for x in ids])
    return float(F.cross_entropy(logits, torch.cat([x[1:] for x in ids])))


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_transformers_trainer_lowers_the_loss_and_its_result_loads(tmp_path, lora):
    model, tokenizer = (
        load_remote(exported().folder),
        AutoTokenizer.from_pretrained(exported().folder, trust_remote_code=True),
    )
    rows = [dict(tokenizer(text)) for text in TEXTS]
    before = direct_loss(model, rows)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    arguments = TrainingArguments(
        tmp_path, max_steps=8, learning_rate=0.02, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        gradient_checkpointing=True, logging_steps=1, save_strategy="no", report_to="none", use_cpu=True,
    )  # fmt: skip
    trainer = Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows, rows)
    trainer.train()
    after = direct_loss(model, rows)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(before, abs=1e-3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(after, abs=1e-4)
    assert after < 0.9 * before

    prompt = torch.tensor([rows[0]["input_ids"]])
    generated = [model.generate(input_ids=prompt, max_new_tokens=5, use_cache=use) for use in (True, False)]
    assert torch.equal(*generated)
    (model.merge_and_unload() if lora else model).save_pretrained(tmp_path / "tuned")
    assert direct_loss(load_remote(tmp_path / "tuned"), rows) == pytest.approx(after, rel=1e-5)


def test_transformers_trainer_adds_the_balancing_loss_once(tmp_path):
    folder = exported("experts").folder
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    rows = [dict(tokenizer(text)) for text in TEXTS[:2]]
    direct, balancing = load_remote(folder), []

    def add_balancing_loss(norm, _, x):
        """The loss is `0.1 * sum_e load_e * mean_score_e`, for 2 choices among 4 experts with sigmoid scores."""
        layer = next(block.mlp for block in direct.model.layers if block.mlp_norm is norm)
        scores = (x @ layer.router.weight.T).sigmoid()
        counts = (scores + layer.balancing_bias).topk(2).indices.flatten().bincount(minlength=4)
        balancing.append(0.1 * (4 * counts / counts.sum()) @ (scores / scores.sum(1, keepdim=True)).mean(0))

    for block in direct.model.layers:
        block.mlp_norm.register_forward_hook(add_balancing_loss)
    targets = sum(len(row["input_ids"]) - 1 for row in rows)
    for ids in (torch.tensor(row["input_ids"]) for row in rows):
        balancing.clear()
        loss = F.cross_entropy(direct(ids[None]).logits[0, :-1], ids[1:])
        ((loss + sum(balancing)) * (len(ids) - 1) / targets).backward()

    model = load_remote(folder)
    arguments = TrainingArguments(
        tmp_path, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0, per_device_train_batch_size=1,
        gradient_accumulation_steps=2, save_strategy="no", report_to="none", use_cpu=True,
    )  # fmt: skip
    Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows).train()
    for before, after in zip(direct.model.layers, model.model.layers):
        router = before.mlp.router.weight
        assert error(router - after.mlp.router.weight, router.grad) < 1e-4
