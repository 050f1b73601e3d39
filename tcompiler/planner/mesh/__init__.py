"""Plans for a mesh of processing elements: stages, partitions, memory and predicted cycles."""
