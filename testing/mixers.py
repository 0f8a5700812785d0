"""Contract tests for a token mixer, on a CPU. docs/guides/plugins.md shows how to run them on your own."""

from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ..configs.schema import RECOMPUTE_LEVELS
from ..data.tokenizer import load_tokenizer
from ..inference.engine import Engine
from ..inference.requests import Sampling
from ..model.convert.standalone import add_code
from ..model.decoding.cache import TnlCache
from ..model.modeling import TnlForCausalLM
from ..model.stack import has_fixed_state, has_slots
from .models import VOCABULARY, error, gradients, small_model, worst_error

BOUND = 1e-5  # on relative errors in fp32


def random_ids(rows: int, length: int) -> Tensor:
    return torch.randint(VOCABULARY, (rows, length))


class MixerTests:
    """Subclass it as `Test...`, with the `overrides` that give a model your mixer."""

    overrides: ClassVar[list[str]]

    @pytest.fixture
    def model(self) -> TnlForCausalLM:
        torch.manual_seed(0)
        return small_model(*self.overrides, "data.reset_documents=false")

    def test_no_token_sees_a_later_one(self, model: TnlForCausalLM) -> None:
        ids = random_ids(1, 100)
        assert error(model(ids).logits[:, :70], model(ids[:, :70]).logits) < BOUND

    def test_a_token_sees_an_earlier_one(self, model: TnlForCausalLM) -> None:
        ids = random_ids(1, 8)
        changed = torch.cat([ids[:, :6], (ids[:, 6:7] + 1) % VOCABULARY, ids[:, 7:]], 1)
        assert error(model(changed).logits[:, -1], model(ids).logits[:, -1]) > BOUND

    def test_packed_documents_equal_separate_ones(self, model: TnlForCausalLM) -> None:
        """Padded rows reach a mixer as packed documents, so this holds even for one that does not train on them."""
        ids = random_ids(2, 68)
        lengths = [1, 63, 4, 61, 7]
        packed = model(ids, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0)).logits.flatten(0, 1)
        alone = torch.cat([model(document[None]).logits[0] for document in ids.flatten().split(lengths)])
        assert error(packed, alone) < BOUND

    @pytest.mark.parametrize("pieces", [[70, 1, 129], [1] * 200], ids=["70+1+129", "one by one"])
    @torch.no_grad()
    def test_a_cache_continues_a_sequence(self, model: TnlForCausalLM, pieces: list[int]) -> None:
        ids = random_ids(2, 200)
        cache = TnlCache()
        continued = torch.cat([model(piece, past_key_values=cache).logits for piece in ids.split(pieces, 1)], 1)
        assert error(continued, model(ids).logits) < BOUND

    @pytest.mark.parametrize("lengths", [[3], [70], [3, 70]])
    @pytest.mark.parametrize("side", ["left", "right"])
    @torch.no_grad()
    def test_padding_reaches_neither_the_outputs_nor_the_state(
        self, model: TnlForCausalLM, side: str, lengths: list[int]
    ) -> None:
        ids = random_ids(len(lengths), 75)
        following = random_ids(len(lengths), 2)
        mask = torch.arange(75) < torch.tensor(lengths)[:, None]
        mask = mask.flip(1) if side == "left" else mask
        cache = TnlCache()
        padded = model(ids, attention_mask=mask.long(), past_key_values=cache).logits
        after = model(following, past_key_values=cache).logits
        for row in range(len(lengths)):
            expected = model(torch.cat([ids[row, mask[row]], following[row]])[None]).logits[0]
            assert error(torch.cat([padded[row, mask[row]], after[row]]), expected) < BOUND

    @torch.no_grad()
    def test_generation_equals_the_full_forward_pass(self, model: TnlForCausalLM) -> None:
        ids = model.generate(random_ids(2, 20), max_new_tokens=10, do_sample=False)
        assert torch.equal(ids[:, 20:], model(ids[:, :-1]).logits[:, 19:].argmax(-1))

    @torch.no_grad()
    def test_the_decoder_equals_generate_whenever_a_request_joins(self, model: TnlForCausalLM) -> None:
        if not has_slots(model.config.architecture):
            pytest.skip("the state has no slots")
        engine = Engine(model, load_tokenizer("bytes"), batch_size=3, max_length=100)
        sizes = [(70, 12), (1, 5), (33, 14), (2, 3), (45, 9)]  # of a prompt, and of its completion
        jobs = [engine.job(random_ids(1, old)[0].tolist(), Sampling(new, logprobs=0)) for old, new in sizes]
        for completion in engine.run(jobs):
            prompt, new = torch.tensor([completion.prompt]), len(completion.tokens)
            ids = model.generate(prompt, max_new_tokens=new, do_sample=False)
            assert completion.tokens == ids[0, -new:].tolist()
            expected = model(ids[:, :-1]).logits[0, -new:].log_softmax(-1).amax(-1)
            assert error(torch.tensor([score.logprob for score in completion.scores]), expected) < BOUND

    def test_a_fixed_state_starts_empty_keeps_its_size_and_carries_gradients(self, model: TnlForCausalLM) -> None:
        if not has_fixed_state(model.config.architecture):
            pytest.skip("the state grows")
        model.double()  # in fp32, the gradient of a small parameter can be mostly rounding
        ids = random_ids(2, 70)
        cache = TnlCache()
        cache.states = [block.empty_state(2, ids.device) for block in model.model.layers]
        shapes = [x.shape for state in cache.states for x in state]
        halves = [model(half, targets=half, past_key_values=cache).loss for half in ids.chunk(2, 1)]
        assert [x.shape for state in cache.states for x in state] == shapes
        expected = gradients(model, model(ids, targets=ids).loss)
        assert worst_error(gradients(model, (halves[0] + halves[1]) / 2), expected) < BOUND

    @pytest.mark.parametrize("level", RECOMPUTE_LEVELS[1:])
    def test_recomputation_changes_no_gradient(self, model: TnlForCausalLM, level: str) -> None:
        ids = random_ids(2, 70)
        expected = gradients(model, model(ids, targets=ids).loss)
        model.set_recompute(level)
        assert worst_error(gradients(model, model(ids, targets=ids).loss), expected) < 1e-6

    def test_a_block_compiles_whole(self, model: TnlForCausalLM) -> None:
        """A run on a GPU compiles each block, unless train.compile=false."""
        ids = random_ids(2, 30)
        expected = gradients(model, model(ids, targets=ids).loss)
        model.set_recompute("elementwise")
        torch.compiler.reset()
        model.model.layers[-1].compile_whole(backend="aot_eager")
        assert worst_error(gradients(model, model(ids, targets=ids).loss), expected) < BOUND

    def test_it_runs_in_bf16(self, model: TnlForCausalLM) -> None:
        ids = random_ids(2, 70)
        expected = model(ids, targets=ids).loss
        loss = model.bfloat16()(ids, targets=ids).loss
        assert error(loss, expected) < 0.01
        assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())

    @torch.no_grad()
    def test_an_exports_own_code_gives_the_same_logits(self, model: TnlForCausalLM, tmp_path: Path) -> None:
        add_code(model, tmp_path)
        model.save_pretrained(tmp_path)
        loaded: Any = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
        ids = random_ids(2, 70)
        assert not isinstance(loaded, TnlForCausalLM)
        assert error(loaded(ids).logits, model(ids).logits) < BOUND
