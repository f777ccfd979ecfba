"""Adds to the key of torch.compile's disk caches what they would not know."""

import torch


def tag_compile_caches(name: str, value: str) -> None:
    """Replaces an earlier value of `name`, and keeps what the user has put there."""
    prefix = f"opwright:{name}="
    tag = torch.compiler.config.cache_key_tag
    words = tag.split(" ") if tag else []
    others = [word for word in words if not word.startswith("opwright:")]
    ours = [word for word in words if word not in others and not word.startswith(prefix)]
    torch.compiler.config.cache_key_tag = " ".join([*others, *sorted([*ours, prefix + value])])
