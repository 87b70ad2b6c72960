"""The only code that loops over cells: niches, leakage, the solver and the evidence. It knows arrays alone."""
