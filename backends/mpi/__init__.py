"""Running schedules on MPI ranks."""
