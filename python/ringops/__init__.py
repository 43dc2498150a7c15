"""Collective operators with PaddlePaddle's names and meanings."""
