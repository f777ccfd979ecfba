"""What a formula allows when its tensors are spread over ranks."""
