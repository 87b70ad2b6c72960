"""The scheduler (a pilot, gene blocks, the gather), its record, and the tables made from that record."""
