"""Running given tokens through a model: scores, vectors, perplexity and speed."""
