"""Uses the private APIs of torch, so that the other folders need not."""
