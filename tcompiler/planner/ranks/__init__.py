"""Planning for many processes: the stages of a program, and a processor grid for each."""
