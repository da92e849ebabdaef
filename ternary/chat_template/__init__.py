"""From chat messages to token ids."""

from ternary.chat_template.template import ChatTemplate, template_repairs

__all__ = ["ChatTemplate", "template_repairs"]
