"""A reply's parts: the form that it is to have, and reading reasoning, answer and calls from its tokens."""
