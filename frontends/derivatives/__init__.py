"""Reverse-mode derivatives: from a program to the program of its gradients."""
