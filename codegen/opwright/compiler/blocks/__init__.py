"""Cuts a formula with matrix products into steps that can run one block at a time."""
