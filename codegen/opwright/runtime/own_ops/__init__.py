"""The ops under `torch.ops.opwright`, which the runtime itself puts into graphs."""
