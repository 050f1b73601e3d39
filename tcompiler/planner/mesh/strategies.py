"""The names of the mesh's strategies. The command's help reads them, so this imports nothing."""

STRATEGIES = ("reduce", "segments", "fibres")
CHOICES = ("auto", *STRATEGIES)
