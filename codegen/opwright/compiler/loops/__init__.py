"""Turns a graph into loops, and runs or measures them."""
