"""The harness that the training suite and the paper's experiments share."""
