"""The other questions, each of which reads the counts: gene sets, nulls, patients' slopes, composition, regions."""
