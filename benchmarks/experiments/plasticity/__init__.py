"""Loss of plasticity: the penalty against the usual remedies, on data that keeps changing."""
