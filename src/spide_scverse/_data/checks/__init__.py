"""Every refusal of wrong input that precedes long work. Each message names the cause and the fix."""
