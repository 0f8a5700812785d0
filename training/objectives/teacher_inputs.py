"""Gives a teacher the BOS token that it was trained with, where tnl's batches open a document with end-of-text."""

from torch import Size, Tensor

from ...configs.schema import Data
from ...data.tokenizer import load_tokenizer
from ...model.layout import Layout
from ..feeding.text import data_tokenizer
from ..huggingface.stored_model import StoredModel


class TeacherInputs:
    """Translates a batch's ids for a teacher whose tokenizer puts a BOS token before every text, as Llama 3's does.

    Any other teacher reads the ids unchanged. So does a run of tnl, which never trained with its tokenizer's BOS token.
    """

    def __init__(self, teacher: StoredModel, data: Data) -> None:
        tokenizer = load_tokenizer(str(teacher.tokenizer))
        has_bos = teacher.checkpoint is None and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        self._bos_id = tokenizer.bos_token_id if has_bos else None
        self._eos_id = load_tokenizer(data_tokenizer(data), data.end_token).eos_token_id
        self._is_packed = data.reset_documents

    def __call__(self, input_ids: Tensor, layout: Layout) -> Tensor:
        """Returns the teacher's ids `[B, T]`."""
        if self._bos_id is None:
            return input_ids
        opens_document = input_ids == self._eos_id
        if self._is_packed:  # Only packed rows hold conversations, in which end-of-text may also close a turn.
            opens_document &= _is_first(layout, input_ids.shape)
        return input_ids.masked_fill(opens_document, self._bos_id)


def _is_first(layout: Layout, shape: Size) -> Tensor:
    """Marks the first token of each document. A slice of a longer row may begin in the middle of one."""
    is_first = layout.token_places()[1].view(shape) == 0
    if layout.edges is not None:
        is_first[:, 0] = ~layout.edges.continues
    return is_first
