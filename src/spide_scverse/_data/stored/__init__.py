"""What an analysis keeps in `uns` and `obsm`. docs/stored-format.md describes it."""
