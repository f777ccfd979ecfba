"""Rings of ranks, and ops on DTensors."""
