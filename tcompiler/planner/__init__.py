"""The planner, which makes every decision and records it in a `Plan`."""
