"""An emulator of the Wafer-Scale Engine, which runs CSL and knows nothing of tensors."""
