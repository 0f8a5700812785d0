"""Conversations through a chat template: the prompt that a model reads, and the answer that it learns to write."""

from .encoder import ChatEncoder, probe_ids
from .sources import PLAIN_TEMPLATE, change_templates
from .template import Template, prompt_ids

__all__ = ["PLAIN_TEMPLATE", "ChatEncoder", "Template", "change_templates", "probe_ids", "prompt_ids"]
