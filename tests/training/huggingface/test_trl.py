"""TRL's trainers take a step on an export, but never silently leave out the balancing loss of its experts."""

import math

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from exports import exported, load_remote
from transformers import AutoTokenizer

trl = pytest.importorskip("trl")

TEXTS = ["A new text.", "Another, and rather longer, new text.", "More.", "Yet more of it."]
ONE_STEP = {
    "max_steps": 1,
    "learning_rate": 0.01,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Each of TRL's trainers would report its use to the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def model():
    return load_remote(exported().folder, attn_implementation="sdpa")


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained(exported().folder, trust_remote_code=True)


@torch.no_grad()
def summed_loss(model, prompt, completion):
    """Of the completion and its end-of-text token, alone in a row."""
    ids = torch.tensor([*prompt.encode(), *completion.encode(), 256])
    losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    return float(losses[max(len(prompt) - 1, 0) :].sum())


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_sft_starts_from_the_loss_of_each_text_alone_and_lowers_it(tmp_path, model, tokenizer, packing):
    def mean_loss():
        return sum(summed_loss(model, "", text) for text in TEXTS) / sum(map(len, TEXTS))

    before = mean_loss()
    arguments = trl.SFTConfig(tmp_path, packing=packing, max_length=64, **ONE_STEP)
    texts = Dataset.from_dict({"text": TEXTS})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer)
    assert len(trainer.train_dataset) == (2 if packing else 4)
    assert trainer.train().training_loss == pytest.approx(before, rel=1e-5)
    assert mean_loss() < before


def test_dpo_scores_each_answer_alone_and_prefers_the_chosen(tmp_path, model, tokenizer):
    pairs = {"prompt": TEXTS, "chosen": [" yes"] * 4, "rejected": [" never at all"] * 4}

    def log_p(answer):
        return -sum(summed_loss(model, *pair) for pair in zip(TEXTS, pairs[answer])) / len(TEXTS)

    chosen, rejected = log_p("chosen"), log_p("rejected")
    trainer = trl.DPOTrainer(
        model,
        ref_model=load_remote(exported().folder),
        args=trl.DPOConfig(tmp_path, **ONE_STEP),
        train_dataset=Dataset.from_dict(pairs),
        processing_class=tokenizer,
    )
    assert trainer.train().training_loss == pytest.approx(math.log(2), rel=1e-5)
    logged = trainer.state.log_history[0]
    assert (logged["logps/chosen"], logged["logps/rejected"]) == pytest.approx((chosen, rejected), rel=1e-5)
    assert log_p("chosen") - log_p("rejected") > chosen - rejected


def test_grpo_samples_what_the_tokenizer_can_decode_and_moves_towards_the_reward(tmp_path, model, tokenizer):
    samples = []

    def reward(prompts, completion_ids, **_):
        samples.extend(zip(prompts, completion_ids))
        return [float(index % 2) for index in range(len(prompts))]

    @torch.no_grad()
    def preference(model):
        """The log-probability of the rewarded samples, less that of the others."""
        total = 0.0
        for index, (prompt, ids) in enumerate(samples):
            logits = model(torch.tensor([[*prompt.encode(), *ids]])).logits[0, len(prompt) - 1 : -1]
            total += (-1) ** index * float(F.cross_entropy(logits, torch.tensor(ids), reduction="sum"))
        return total

    arguments = trl.GRPOConfig(tmp_path, num_generations=2, max_completion_length=8, temperature=2.0, **ONE_STEP)
    prompts = Dataset.from_dict({"prompt": TEXTS[:2]})
    trl.GRPOTrainer(model, reward, arguments, train_dataset=prompts, processing_class=tokenizer).train()
    assert len(samples) == 4
    assert max(token for _, ids in samples for token in ids) < len(tokenizer)
    assert preference(model) > preference(load_remote(exported().folder))


def trainer_of_experts(kind, folder, model, peft_config=None, **settings):
    tokenizer = AutoTokenizer.from_pretrained(exported("experts").folder, trust_remote_code=True)
    shared = {"processing_class": tokenizer, "peft_config": peft_config}
    settings |= ONE_STEP
    if kind == "sft":
        texts = Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(model, trl.SFTConfig(folder, **settings), train_dataset=texts, **shared)
    if kind == "dpo":
        pairs = Dataset.from_dict({"prompt": TEXTS, "chosen": [" yes"] * 4, "rejected": [" no"] * 4})
        reference = load_remote(exported("experts").folder)
        return trl.DPOTrainer(model, reference, trl.DPOConfig(folder, **settings), train_dataset=pairs, **shared)
    arguments = trl.GRPOConfig(folder, num_generations=2, max_completion_length=4, **settings)
    prompts = Dataset.from_dict({"prompt": TEXTS[:2]})
    return trl.GRPOTrainer(model, lambda prompts, **_: [0.0] * len(prompts), arguments, train_dataset=prompts, **shared)


@pytest.mark.parametrize(("kind", "lora"), [("sft", False), ("sft", True), ("dpo", False), ("grpo", False)])
def test_a_model_with_a_balancing_loss_is_refused_with_the_fix(tmp_path, kind, lora):
    adapter = None
    if lora:
        adapter = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", target_modules=["qkv"])
    trainer = trainer_of_experts(kind, tmp_path, load_remote(exported("experts").folder), adapter)
    with pytest.raises(ValueError, match=r"its own balancing loss.*Trainer.*router_aux_loss_coef=0\.0"):
        trainer.train()


@pytest.mark.parametrize(
    ("of_model", "of_trainer"),
    [({}, {"router_aux_loss_coef": 0.0}), ({"balance_loss": 0.0}, {})],
    ids=["in the trainer", "in the model"],
)
def test_sft_trains_experts_on_the_cross_entropy_alone_once_balancing_is_off(tmp_path, of_model, of_trainer):
    model = load_remote(exported("experts").folder, **of_model)
    before = sum(summed_loss(model, "", text) for text in TEXTS) / sum(map(len, TEXTS))
    trainer = trainer_of_experts("sft", tmp_path, model, **of_trainer)
    assert trainer.train().training_loss == pytest.approx(before, rel=1e-5)
