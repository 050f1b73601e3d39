"""A whole plan as one object file, whose entry point C and `tcompiler.load` both call."""
