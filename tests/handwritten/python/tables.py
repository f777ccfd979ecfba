import torch

TWO = torch.tensor(2, device="cpu")
