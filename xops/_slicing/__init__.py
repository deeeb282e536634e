"""The slicing ops: one reading of their bounds, for kernels, views and export alike."""
