"""`opwright.trace` and `opwright bench`: where an op's NaN comes from, and how fast it is."""
