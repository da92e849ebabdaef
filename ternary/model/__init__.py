"""From a model file to hidden states and logits."""
