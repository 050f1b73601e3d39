"""The host: its commands, and the interface that scripts for the SDK expect."""
