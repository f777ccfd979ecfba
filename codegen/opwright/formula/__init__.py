"""The formula language of `kernel.expr`: parsing, typing and differentiation."""
