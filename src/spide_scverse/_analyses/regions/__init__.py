"""Expression between labelled regions of tissue."""
