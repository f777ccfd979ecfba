"""Runs ops on DTensors. Nothing here is imported before `torch.distributed.tensor` is."""
