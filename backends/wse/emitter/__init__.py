"""From a mesh plan to CSL, and to the copies and launches that the host makes."""
