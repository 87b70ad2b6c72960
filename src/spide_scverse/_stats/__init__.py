"""Small float64 algebra on the evidence: across patients, centring, moderation and combining."""
