"""The passes over patches that fitting repeats, in plain torch and fused."""
