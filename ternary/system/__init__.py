"""The computer around the package: its CPUs, its disk cache, and the model hub."""
