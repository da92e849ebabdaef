"""Where a template's text comes from: the file, a repair of it, a name, or the user."""

from collections.abc import Mapping
from typing import Any

from ternary.errors import TernaryError

_KEY = "tokenizer.chat_template"
_TRAINED_2B4T_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)
NAMED_TEMPLATES = {
    "chatml": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama3": (
        "{% for message in messages %}"
        "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content | trim }}<|eot_id|>"
        "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
}
TURN_ENDS = {NAMED_TEMPLATES["chatml"]: "<|im_end|>", NAMED_TEMPLATES["llama3"]: "<|eot_id|>"}


def template_repairs(metadata: Mapping[str, Any]) -> list[str]:
    """A line for each fault of the file's chat template that is put right."""
    if not _has_wrong_2b4t_template(metadata):
        return []
    return ["the chat template (Human: ... BITNETAssistant:) is not the trained one: using Role: text<|eot_id|>"]


def template_source(metadata: Mapping[str, Any], given: str | None) -> str:
    source: Any = given
    if source is None:
        source = _TRAINED_2B4T_TEMPLATE if _has_wrong_2b4t_template(metadata) else metadata.get(_KEY, "")
    if not isinstance(source, str):
        raise TernaryError(f"the chat template must be a string, not {type(source).__name__}")
    source = source.removeprefix("\ufeff")
    if not source.strip():
        raise TernaryError(
            f"the model has no chat template: supply one (--chat-template) as {', '.join(NAMED_TEMPLATES)} or "
            "Jinja text, or use a plain prompt"
        )
    return NAMED_TEMPLATES.get(source, source)


def _has_wrong_2b4t_template(metadata: Mapping[str, Any]) -> bool:
    source = metadata.get(_KEY)
    return isinstance(source, str) and "BITNETAssistant:" in source
