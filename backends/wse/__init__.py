"""The Wafer-Scale Engine: an emitter of CSL and an emulator, which share no code."""
