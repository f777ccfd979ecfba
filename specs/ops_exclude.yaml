# A generated signature would be wrong for these. op_compat.yaml names a hand-written one.
- reshape  # its list of tensors wins over its one tensor
- split  # it also has `num`
- mp_allreduce_sum  # its signature has no attributes
