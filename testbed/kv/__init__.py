"""KV blocks beyond one table: groups of layers, tiers, and transfers between replicas."""
