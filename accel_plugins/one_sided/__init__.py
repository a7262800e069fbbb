"""The memory pool, symmetric memory, windows and the fused operators. Each module is imported on use."""
