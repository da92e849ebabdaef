"""OpenAI's Responses API without stored state: a translation to and from a chat request."""

from ternary.server.responses.reply import ResponseReply
from ternary.server.responses.request import ResponseJob, parse_response

__all__ = ["ResponseJob", "ResponseReply", "parse_response"]
