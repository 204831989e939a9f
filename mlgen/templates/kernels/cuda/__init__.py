"""The fused E step for NVIDIA GPUs, in Triton."""
