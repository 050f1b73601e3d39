"""Tucker decompositions, robust PCA and the power method."""
