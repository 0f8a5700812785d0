"""Training on conversations."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from chats import ANSWERS, turns, write_chats
from exports import load_remote
from helpers import gradients, worst_error
from ranks import run_ranks
from runs import column, small_config, train, weights
from transformers import AutoTokenizer, pipeline

from tnl.common.errors import ConfigError
from tnl.data.sampling.packing import PackedStream
from tnl.model.configuration import TnlConfig
from tnl.model.modeling import TnlForCausalLM
from tnl.scripts import generate
from tnl.training import loop
from tnl.training.feeding.text import open_text
from tnl.training.huggingface.export import export
from tnl.training.step.engine import Engine

T = 96
# With an epsilon far above any gradient, Adam moves the weights by `lr / epsilon` times the gradient.
ONE_STEP = [
    f"train.seq_len={T}", "train.steps=1", "schedule.warmup_steps=1", "optimizer.lr=1e15", "optimizer.eps=1e9",
    "optimizer.weight_decay=0", "optimizer.clip=0", "model.vocab_size=384", "validation.every=0",
    "checkpoint.enabled=false", "train.max_diverged_steps=0",
]  # fmt: skip


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


def plain(chats):
    """Each conversation of the first step passes alone, and the loss is the mean over all their targets."""
    config = small_config(chats, "unused", *ONE_STEP)
    batch = PackedStream(open_text(config.data, validating=False).mixture.corpora["train"], T, seed=0).batch(0, 8, T)
    assert len(set((batch.labels >= 0).sum(1).tolist())) > 3  # or the mean of the rows' means would do
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model))).double()
    alone = batch.input_ids.flatten().split(batch.cu_seqlens.diff().tolist())
    loss = F.cross_entropy(torch.cat([model(ids[None]).logits[0] for ids in alone]), batch.labels.flatten())
    return loss.item(), gradients(model, loss)


def first_gradients(chats, folder, layouts):
    moved, step = [], Engine.step

    def watch(engine, *arguments, **options):
        before, result = weights(engine), step(engine, *arguments, **options)
        moved.append((result.loss, {name: (before[name] - x) / 1e6 for name, x in weights(engine).items()}))
        return result

    Engine.step = watch
    for number, layout in enumerate(layouts):
        loop.train(small_config(chats, folder / str(number), *ONE_STEP, *layout.split()))
    return moved


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, ["train.micro_batch_size=8", "train.micro_batch_size=2", "train.micro_batch_size=1 train.segment_len=20"]),
        (2, ["train.micro_batch_size=4", "train.micro_batch_size=1 parallel.zero_stage=3", "parallel.sequence=2"]),
    ],
)
def test_however_the_rows_are_dealt_the_gradient_is_plain_pytorchs(chats, tmp_path, ranks, layouts):
    expected_loss, expected = plain(chats)
    results = run_ranks(ranks, first_gradients, chats, tmp_path, layouts)[0]
    assert len(results) == len(layouts)
    for loss, found in results:
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert worst_error(found, expected) < 1e-4


@pytest.mark.slow
def test_the_tuned_export_answers_in_its_template_and_stops(chats, chat_tokenizer, tmp_path, capsys):
    tuning = [f"data.tokenizer={chat_tokenizer}", "train.seq_len=48", "train.steps=200", "data.validation_fraction=0"]
    [(_, said)] = run_ranks(1, train, chats, tmp_path / "run", *tuning)
    assert "200 conversations, packed into" in said
    export(tmp_path / "run", tmp_path / "export")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export", trust_remote_code=True)
    chat = pipeline("text-generation", load_remote(tmp_path / "export"), tokenizer=tokenizer)
    for question, answer in ANSWERS.items():
        [reply] = chat(turns(question), max_new_tokens=30, do_sample=False)
        assert reply["generated_text"] == turns(question, answer)
    capsys.readouterr()
    generate.main([f"model={tmp_path / 'run'}", "prompt=grass", "chat=true", "temperature=0"])
    assert capsys.readouterr().out == "green as ever\n"


def test_a_mixture_with_text_resumes_bit_for_bit_and_counts_what_it_cuts(chats, text, tmp_path):
    mixed = ["data.path=null", f"data.sources.chat.path={chats}", f"data.sources.text.path={text}", "train.steps=4"]
    late = write_chats(tmp_path / "late.jsonl", [turns("?" * 64, "yes")])
    mixed += ["train.seq_len=64", f"validation.sets.late={late}"]
    whole, _, (resumed, said) = run_ranks(1, whole_and_resumed, tmp_path, mixed)[0]
    assert all(whole[0][name].equal(x) for name, x in resumed.items())
    assert column(tmp_path / "resumed", "source_tokens")[-1] == {"chat": 1024, "text": 1024}
    assert "conversations in the source chat are longer than train.seq_len=64" in said
    assert "Not validating on late" in said


def whole_and_resumed(folder, settings):
    runs = [("whole",), ("resumed", "run.stop_at_step=2"), ("resumed",)]
    return [train("unused", folder / name, *settings, *more) for name, *more in runs]


@pytest.mark.parametrize(
    ("setting", "fix"),
    [("data.reset_documents=false", "reset_documents=true"), ("train.length_warmup=[[2,16]]", r"length_warmup=\[\]")],
)
def test_what_would_spoil_the_packing_is_refused(chats, tmp_path, setting, fix):
    with pytest.raises(ConfigError, match=fix):
        loop.train(small_config(chats, tmp_path / "run", setting, "run.dry=true"))


def test_a_length_that_would_lose_most_targets_is_refused_with_one_that_fits(tmp_path):
    path = write_chats(tmp_path / "long.jsonl", [turns(f"{n}" * 20, "yes") for n in range(9)] + [turns("a", "b")])
    settings = ["run.dry=true", "data.validation_fraction=0"]
    fits = len(f"User:\n{'0' * 20}\n\nAssistant:\nyes")
    with pytest.raises(ConfigError, match=rf"9 of the 10 conversations.* 36 of .*38 targets.* train\.seq_len={fits}"):
        loop.train(small_config(path, tmp_path / "run", *settings))
    loop.train(small_config(path, tmp_path / "run", *settings, f"train.seq_len={fits}"))
