"""Turns the entry of a formula into the ops that serve it, before they are linked."""
