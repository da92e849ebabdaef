"""Tool calls: what is on offer, the grammar that a call must follow, and reading one as it is written."""
