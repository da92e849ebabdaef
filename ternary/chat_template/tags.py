"""The tags with which models frame their reasoning, their calls and the results of those."""

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
REASONING_TAGS = (THINK, END_THINK)
TOOL_TAGS = (CALL, END_CALL, RESULT, END_RESULT)
