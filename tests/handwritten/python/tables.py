import torch

TWO = torch.tensor(2, device="cpu")
KEPT = torch.zeros(3, device="cpu")
