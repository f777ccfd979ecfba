"""Turns a tensor formula into loops, and bounds the size of any kernel. It knows no device."""
