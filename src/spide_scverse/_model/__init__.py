"""The settings, the cohort and the records that the layers hand each other. Nothing here imports torch."""
