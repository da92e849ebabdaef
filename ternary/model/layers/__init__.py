"""The kinds of layer. Each owns its tensors, its steps, and what it remembers of a sequence."""
