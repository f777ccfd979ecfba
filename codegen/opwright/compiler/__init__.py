"""Turns the text of a formula into typed graphs, their gradients, and loops."""
