"""From chat messages to token ids."""

from ternary.chat_template.sources import NAMED_TEMPLATES, template_repairs
from ternary.chat_template.template import ChatTemplate

__all__ = ["NAMED_TEMPLATES", "ChatTemplate", "template_repairs"]
