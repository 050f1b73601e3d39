"""Cores, routers and time. Python runs the tasks, and native code moves the wavelets."""
