"""The Python side of one call: its arguments, its overload and its errors."""
